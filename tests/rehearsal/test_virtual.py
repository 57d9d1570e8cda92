"""`run --virtual` and `launch --virtual`: real jobs on virtual cards, as users start them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, command, metrics, on_virtual_cards, relative_error, stored_tensors
from layouts import as_flags, settings_of
from s3_server import free_port

from mindtrain.cli import main

# Large weights are sharded by the optimiser, and the small ones are not.
KEYS = {"num_samples": 32, "callbacks.1.save_checkpoint_steps": 2, "do_eval": True, "tensorboard": False}
KEYS |= {"parallel.parallel_optimizer_config.parallel_optimizer_threshold": 5, "runner_config.sink_size": 2}


def recipe(case, output):
    return ["--config=llama/tiny", *as_flags(settings_of(f"{case} shallow") | KEYS | {"output_dir": output})]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Four steps on two cards, started by msrun alone."""
    folder = tmp_path_factory.mktemp("trained")
    msrun = [Path(sys.executable).with_name("msrun"), "--worker_num=2", "--local_worker_num=2", "--join=True"]
    script = [ROOT / "run.py", *recipe("llama shard", "out"), "--virtual"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    finished = subprocess.run(
        [*msrun, f"--master_port={free_port()}", *script], cwd=folder, env=environment, capture_output=True, timeout=900
    )
    assert finished.returncode == 0, (folder / "worker_0.log").read_text()[-3000:]
    return folder


def from_step_2(trained):
    shutil.copytree(trained / "out", "out")
    shutil.rmtree("out/checkpoint/sft-00000004")


def test_the_log_the_metrics_and_the_report_say_that_the_cards_are_virtual(trained):
    assert "Running on 2 virtual Ascend910B1 card(s)" in (trained / "worker_0.log").read_text()
    steps = metrics(trained / "out")
    assert len(steps) == 4 and all(step["virtual"] is True for step in steps) and steps[-1]["eval_loss"] > 0
    assert not {"mfu", "tflops_per_device", "tokens_per_second"} & steps[0].keys()
    assert main(["report", str(trained / "out"), "--output", "report.html"]) == 0
    page = Path("report.html").read_text()
    assert "ran on virtual cards" in page and "utilisation" not in page and "MFU" not in page


def test_a_resume_in_another_order_of_streams_has_the_same_bits_and_sums_gradients_in_float32(trained):
    from_step_2(trained)
    words = ["-m", "mindtrain", "launch", "--workers=2", *recipe("llama shard", "out"), "--resume_training=True"]
    finished = on_virtual_cards(*words, options=["--order=5", "--trace=trace.txt"])
    assert finished.returncode == 0 and "after step 2 of 4" in finished.stdout, finished.stderr[-3000:]
    ours, theirs = (stored_tensors(out / "checkpoint/sft-00000004") for out in (Path("out"), trained / "out"))
    assert [name for name in theirs if not np.array_equal(ours[name], theirs[name])] == []
    assert metrics("out")[-1]["eval_loss"] == metrics(trained / "out")[-1]["eval_loss"]

    calls = set(re.findall(r"Hccl(\w+)\((\w+)\[(\d+)", Path("trace.txt").read_text()))
    assert {dtype for kind, dtype, _ in calls if "Reduce" in kind} == {"float32"}
    # The head is [260, 64], in two shards. A gain has 64 values, which is under the threshold.
    head, gain = str(130 * 64), str(64)
    assert {
        ("AllGather", "bfloat16", head),
        ("ReduceScatter", "float32", head),
        ("AllReduce", "float32", gain),
    } <= calls


def test_slices_saved_by_cards_go_on_in_another_layout_and_on_a_cpu(trained):
    on_cards = ["launch", "--virtual", "--workers=2", *recipe("llama sp accumulate", "out")]
    expected = stored_tensors(trained / "out/checkpoint/sft-00000004")
    for words in (on_cards, ["run", *recipe("llama", "out"), "--device_target=CPU"]):
        from_step_2(trained)
        finished = command(*words, "--resume_training=True")
        assert finished.returncode == 0, finished.stderr[-3000:]
        losses = [[step["loss"] for step in metrics(out)] for out in ("out", trained / "out")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-2)
        ours = stored_tensors("out/checkpoint/sft-00000004")
        assert max(relative_error(ours[name], expected[name]) for name in expected) < 0.1
        shutil.rmtree("out")


def test_a_cpu_recipe_is_evaluated_on_a_card_and_the_result_is_marked(trained):
    words = ["--run_mode=eval", "--load_checkpoint", trained / "out", "--context.jit_config.jit_level=O1"]
    Path("cpu.yaml").write_text("base_config: llama/tiny\ncontext: {device_target: CPU}")
    finished = command("run", "--virtual", "--chip=910b3", *recipe("llama", "out"), "--config=cpu.yaml", *words)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert "virtual Ascend910B3" in finished.stdout and "Skipped jit_level O1" in finished.stdout
    result = json.loads(Path("out/eval.json").read_text())
    assert result["virtual"] and result["eval_loss"] == pytest.approx(metrics(trained / "out")[-1]["eval_loss"], 1e-3)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --virtual --config qwen3/finetune_8b --use_parallel False", "model.model_config: the job is too large"),
        ("launch --virtual --workers 2048 --config pangu_alpha/pretrain_200b", "it has 2048 ranks"),
        ("launch --workers 2048 run.py --config pangu_alpha/pretrain_200b --virtual", "it has 2048 ranks"),
        ("run --chip Ascend910A --config llama/tiny", "--chip: it describes virtual cards"),
        ("run --virtual --chip H100 --config llama/tiny", "unknown chip 'H100'"),
        ("run --virtual --config llama/tiny --device_target CPU", "--device_target is CPU"),
        ("launch --virtual --workers 4 --local_worker_num 2 --node_rank 0 --config llama/tiny", "has one node"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_written(words, cause, capfd):
    assert main([*words.split(), "--pretrained_model_dir", ""]) == 2
    assert cause in capfd.readouterr().err and not Path("output").exists()
