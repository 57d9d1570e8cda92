"""The flags that `check` suggests for a job that does not fit."""

import json
import re
import shlex

import pytest

from mindtrain.cli import main

ONE_DEVICE = [f"--parallel_config.{degree}=1" for degree in ("data_parallel", "model_parallel", "pipeline_stage")]
EVALUATION = ["--run_mode=eval", "--train_dataset.validation_split=0.1"]
ONE_DEVICE += ["--parallel_config.expert_parallel=1"]
ONE_ROW = ["--parallel_config.context_parallel=1", "--runner_config.batch_size=1"]
SMALL_CARD = "--context.max_device_memory=10GB"
FEW_HEADS = ["--model.model_config.num_hidden_layers=24", "--model.model_config.num_attention_heads=4"]


def check(capsys, *words):
    main(["check", "--json", "--pretrained_model_dir=", *words])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("recipe", "words", "keeps_devices", "keeps_batch"),
    [
        ("qwen3/finetune_8b", ["--chip=Ascend910B4", "--runner_config.batch_size=32"], True, True),
        ("qwen3/finetune_8b", [*ONE_DEVICE, "--parallel_config.context_parallel=2"], False, True),
        ("qwen3/finetune_8b", [*ONE_DEVICE, SMALL_CARD, *EVALUATION], False, True),
        ("qwen3/finetune_8b", [*ONE_DEVICE, SMALL_CARD, "--run_mode=predict"], False, True),
        ("qwen3_moe/finetune_30b_a3b", [*ONE_DEVICE, *ONE_ROW, *FEW_HEADS], False, False),
    ],
)
def test_the_advice_can_be_pasted_and_then_fits_as_promised(capsys, recipe, words, keeps_devices, keeps_batch):
    before = check(capsys, "--config", recipe, *words)
    assert before["fits"] is False
    remedy = before["would_fit"][0]
    advice = before["errors"][-1]
    after = check(capsys, "--config", recipe, *words, *shlex.split(re.search(r"would fit with (.*?) \(\d", advice)[1]))
    assert after["fits"] is True and after["devices"] == remedy["devices"]
    assert max(stage["total_mib"] for stage in after["estimated_memory"]) == remedy["total_mib"]
    assert (after["devices"] == before["devices"]) == keeps_devices
    assert (after["global_batch_size"] == before["global_batch_size"]) == keeps_batch
    assert ("at a global batch of" in advice) != keeps_batch
