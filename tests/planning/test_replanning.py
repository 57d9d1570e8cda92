"""`replan_to_fit` changes a layout only where it would not run, and never the devices or the global batch."""

import json
from pathlib import Path

import pytest

from mindtrain.cli import main

SMALL = {"num_hidden_layers": 4, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 128}
LAYOUT = {"data_parallel": 1, "model_parallel": 4, "context_parallel": 1, "pipeline_stage": 1}


def check(capsys, *words):
    flags = [f"--model.model_config.{key}={value}" for key, value in SMALL.items()]
    flags += [f"--parallel_config.{key}={value}" for key, value in LAYOUT.items()]
    flags += ["--runner_config.gradient_accumulation_steps=1", "--batch_size=4", "--pretrained_model_dir="]
    flags += ["--recompute_config.recompute=False"]
    main(["check", "--json", "--config=qwen3/finetune_8b", *flags, *words])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("fault", "devices", "batch"),
    [(["--batch_size=128"], 4, 128), (["--parallel_config.model_parallel=8"], 8, 4)],
)
def test_a_layout_that_would_not_run_gives_way(capsys, fault, devices, batch):
    assert not check(capsys, *fault)["fits"]
    report = check(capsys, *fault, "--replan_to_fit=True")
    assert (report["fits"], report["devices"], report["global_batch_size"]) == (True, devices, batch)
    assert sum(note.startswith("replan_to_fit: ") for note in report["notes"]) == 1


def test_a_layout_that_fits_is_kept(capsys):
    report = check(capsys, "--replan_to_fit=True")
    assert report["layout"].startswith("mp 4;") and not any("replan_to_fit" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("written", "typed", "is_replanned"),
    [
        ({}, [], True),
        ({}, ["--use_parallel=True"], True),
        ({}, ["--parallel_config.model_parallel=8"], False),
        ({}, ["--replan_to_fit=False"], False),
        ({"replan_to_fit": False}, [], False),
        ({"parallel_config": LAYOUT | {"model_parallel": 8}}, [], False),
    ],
)
def test_only_a_layout_that_was_written_for_mindformers_gives_way_unasked(capsys, written, typed, is_replanned):
    recipe = {
        "base_config": "qwen3/finetune_8b",
        "pretrained_model_dir": "",
        "model": {"model_config": SMALL},
        "parallel_config": LAYOUT | {"model_parallel": 8, "gradient_aggregation_group": 4},
        "recompute_config": {"recompute": False},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe | written))
    main(["check", "--json", "--config=recipe.yaml", *typed])
    report = json.loads(capsys.readouterr().out)
    assert bool(report["fits"]) == is_replanned
    assert any(note.startswith("replan_to_fit: ") for note in report["notes"]) == is_replanned
