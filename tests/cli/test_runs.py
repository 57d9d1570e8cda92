"""Whole runs through the real entry points."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    ROOT,
    command,
    metrics,
    random_samples,
    ready_job,
    run_workers,
    save_recipe,
    small_recipe,
    torch_loss,
    torch_model,
    write_records,
)

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.cli import main
from mindtrain.parallel.device import has_ascend, start_device
from mindtrain.parallel.slices import whole

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_quickstart_learns_offline():
    words = [sys.executable, ROOT / "run.py", "--config", "quickstart"]
    finished = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert finished.returncode == 0, finished.stderr
    steps = metrics("output/quickstart")
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert steps[-1]["loss"] < 0.7 * steps[0]["loss"] and steps[-1]["eval_loss"] < 0.7 * steps[0]["loss"]
    assert {"loss", "lr", "grad_norm", "tokens", "step_seconds", "load_balancing_loss"} <= steps[0].keys()
    line = (
        r" - INFO - \{ Epoch:\[  1/  2\], step:\[   10/ +\d+\], loss: (\d\.\d{6}), "
        r"lm_loss: \S+, load_balancing_loss: \S+, "
        r"per_step_time: \d+ms, lr: \S+, overflow cond: False, loss_scale: 1.0, global_norm: \S+\n"
        r".* - INFO -   \d+\.\d% \|█+ +\| \S+ samples/s/p  \d:\d\d:\d\d \}"
    )
    assert float(re.search(line, finished.stdout)[1]) == pytest.approx(steps[9]["loss"], abs=1e-6)
    assert Path("output/quickstart/resolved_recipe.yaml").exists()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "llama"])
def test_each_tiny_twin_trains_on_the_cpu(family):
    assert main(["run", "--config", f"{family}/tiny", "--device_target", "CPU", "--output_dir", "out"]) == 0
    steps = metrics("out")
    assert len(steps) == 10 and steps[-1]["loss"] < 0.8 * steps[0]["loss"]


def test_two_workers_match_one_process_and_evaluation_matches_torch(tmp_path):
    """The first step's rows have 1 and 9 targets; the last step, and the last evaluation batch, leave a worker idle."""
    reference = torch_model("qwen3_moe", tmp_path / "model", router_aux_loss_coef=0.1, num_hidden_layers=1)
    samples, held_out = random_samples([3, 13, 7, 16, 5, 9, 11]), random_samples([4, 15, 8], seed=1)
    samples[0]["labels"][1] = -100
    loader = {
        "type": "HFDataLoader",
        "path": "json",
        "data_files": write_records(tmp_path / "held_out.jsonl", held_out),
    }
    overrides = {
        "runner_config.batch_size": 2,
        "train_dataset.drop_remainder": False,
        "lr_schedule.learning_rate": 0.01,
        "do_eval": True,
        "eval_step_interval": 2,
        "eval_dataset.data_loader": loader,
        "callbacks": [{"type": "CheckpointMonitor"}],
    }
    recipe = save_recipe(small_recipe(tmp_path, samples, overrides))
    assert main(["run", "--config", recipe, "--output_dir", "one"]) == 0
    run_workers(2, recipe, "two")

    one, two = metrics("one"), metrics("two")
    assert one[0]["targets"] == 10 and one[0]["lm_loss"] == pytest.approx(
        torch_loss(reference, samples[:2]).item(), rel=1e-5
    )
    assert [step["step"] for step in two if "eval_loss" in step] == [2, 4]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert [step.get(key, 0) for step in two] == pytest.approx([step.get(key, 0) for step in one], rel=1e-4)
    saved = [Checkpoint(Path(run, "checkpoint", "CKP-00000004")) for run in ("one", "two")]
    region = whole(saved[0].shapes["adam_m/head.weight"])
    np.testing.assert_allclose(*(checkpoint.read("adam_m/head.weight", region) for checkpoint in saved), atol=1e-6)

    base = f"--load_checkpoint={tmp_path / 'model'}"
    assert main(["run", "--config", recipe, "--output_dir", "one", "--run_mode", "eval", base]) == 0
    evaluated = json.loads(Path("one/eval.json").read_text())
    assert evaluated["eval_loss"] == pytest.approx(torch_loss(reference, held_out).item(), rel=1e-5)
    assert metrics("one") == one


@pytest.mark.slow
def test_smollm2_starts_at_transformers_loss_learns_and_exports():
    """The third step's loss is that of the weights saved after the second, so it is what their export must give."""
    words = ["--output_dir", "out", "--num_samples", 6, "--callbacks.0.save_checkpoint_steps", 2]
    finished = command("run", "--config", "llama/finetune_smollm2_135m", *words)
    assert finished.returncode == 0, finished.stderr
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    rows, room = [], 0
    for line in (ROOT / "configs/data/train.jsonl").read_text().splitlines()[:60]:
        record = json.loads(line)
        turns = [{"role": "user", "content": "\n\n".join(filter(None, [record["instruction"], record["input"]]))}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
        ids = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": record["output"]}])
        if len(ids) > room:
            rows, room = [*rows, []], 256
        room -= len(ids)
        rows[-1].append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]})
    untrained = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with torch.no_grad():
        first, third = (torch_loss(untrained, rows[row] + rows[row + 1]).item() for row in (0, 4))
    steps = metrics("out")
    assert len(rows[0]) > 1 and steps[0]["loss"] == pytest.approx(first, rel=1e-4)
    assert steps[2]["loss"] < 0.8 * third

    assert command("export", "out/checkpoint/smollm2-00000002", "exported").returncode == 0
    with torch.no_grad():
        after = torch_loss(transformers.AutoModelForCausalLM.from_pretrained("exported"), rows[4] + rows[5])
    assert steps[2]["loss"] == pytest.approx(after.item(), rel=1e-4)
    assert transformers.AutoTokenizer.from_pretrained("exported").chat_template == tokenizer.chat_template


@pytest.mark.skipif(has_ascend(), reason="this machine has an NPU")
def test_ascend_with_no_npu_is_one_message_that_names_the_ways_on():
    finished = command("run", "--config", "qwen3/tiny", "--use_parallel", "False")
    assert finished.returncode == 2 and len(finished.stderr.splitlines()) == 1
    assert "--device_target CPU" in finished.stderr and "mindtrain rehearse" in finished.stderr
    assert not Path("output").exists()


def test_the_dry_run_cannot_pass_for_training(monkeypatch, capsys):
    monkeypatch.setenv("MS_SIMULATION_LEVEL", "1")
    assert main(["run", "--config", "quickstart"]) == 2
    assert "MS_SIMULATION_LEVEL" in capsys.readouterr().err and not Path("output").exists()


def check(capsys, *words):
    code = main(["check", "--json", *words])
    return code, json.loads(capsys.readouterr().out)


def test_check_counts_parameters_and_marks_the_supervised_text(tmp_path, capsys):
    reference = torch_model("llama", tmp_path / "model")
    chat = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
    recipe = small_recipe(
        tmp_path, [{"instruction": "Hi\x1b", "output": "Yo"}] * 3, {"runner_config.batch_size": 3}, [chat]
    )
    code, report = check(capsys, "--config", save_recipe(recipe))
    assert (code, report["errors"], report["global_batch_size"]) == (0, [], 3)
    assert report["parameters"] == reference.num_parameters()
    assert report["samples"][0].strip() == r"<|user|>Hi\x1b<|end|><|assistant|>[[Yo<|end|>]]"


def test_check_lists_every_problem_beside_the_figures_it_still_has(capsys):
    code, report = check(
        capsys, "--config", "qwen3/tiny", "--devices", "4", "--optimizer.epz", "1", "--lr_schedule.type", "x"
    )
    assert code == 2 and report["parameters"] > 0
    assert [error.split(":")[0] for error in report["errors"]] == [
        "optimizer.epz",
        "lr_schedule.type",
        "parallel_config",
    ]
    assert check(capsys, "--config", "missing.yaml")[1]["errors"][0].startswith("There is no recipe file")


def test_check_says_that_48_layers_do_not_fit_eight_cards(capsys):
    words = [
        "--config",
        "qwen3_moe/finetune_30b_a3b",
        "--pretrained_model_dir",
        "",
        "--run_mode",
        "train",
        "--parallel_config.micro_batch_num",
        "4",
    ]
    loader = {
        "type": "HFDataLoader",
        "path": "json",
        "data_files": write_records("rows.jsonl", random_samples([5] * 32)),
    }
    words += ["--train_dataset.data_loader", json.dumps(loader), "--model.model_config.seq_length", "4096"]
    code, report = check(capsys, *words)
    assert (code, report["fits"], report["parameters"]) == (0, True, 30_532_122_624)
    code, report = check(capsys, *words, "--parallel_config.context_parallel=2", "--parallel_config.expert_parallel=2")
    assert (code, report["fits"]) == (1, False) and "does not fit" in report["errors"][0]


def test_a_run_leaves_neither_its_log_level_nor_its_compiler_variables_to_the_next(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MS_DEV_SAVE_GRAPHS_PATH", "the programs own")
    caplog.set_level(logging.ERROR, "mindtrain")
    recipe = small_recipe(tmp_path, random_samples([4]), {"context.save_graphs": True})
    start_device(recipe, ready_job(recipe).layout)
    assert os.environ["MS_DEV_SAVE_GRAPHS"] == "2"
    assert main(["run", "--config", save_recipe(recipe), "--context.save_graphs", "False"]) == 0
    assert "MS_DEV_SAVE_GRAPHS" not in os.environ and os.environ["MS_DEV_SAVE_GRAPHS_PATH"] == "the programs own"
    assert logging.getLogger("mindtrain").level == logging.ERROR
