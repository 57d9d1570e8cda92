"""Compiling for Ascend with no NPU, and the choice of kernels."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from helpers import command, metrics

from mindtrain.kernels.attention import (
    AttentionShape,
    FlashAttention,
    PackedFlashAttention,
    PortableAttention,
    attention,
)
from mindtrain.kernels.attention_masks import CausalMask
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.dropout import HashedDropout
from mindtrain.rehearsal.aicpu import aicpu_operators
from mindtrain.rehearsal.card import toolkit
from mindtrain.rehearsal.graph import Operation, RankGraph, TensorType
from mindtrain.rehearsal.pairing import Transfer, by_graph, pairing_problems
from mindtrain.rows import RowShape


def rehearse(*words, env=None):
    finished = command("rehearse", "--json", "--config", *words, env=env)
    assert "WARNING" not in finished.stderr
    return finished.returncode, json.loads(finished.stdout)


def check_timeline(report):
    """The counts come from the exported graph, and the timeline from the dry run's launches."""
    estimate = report["estimated_step"]
    step = estimate["step_seconds"]
    assert estimate["tokens_per_second_per_card"] == pytest.approx(4 * 160 / 8 / step)
    assert estimate["assumed_rates"]["peak_flops"] == 246e12 and 0 < estimate["utilisation"] < 0.01
    events = [event for event in json.loads(Path(estimate["trace"]).read_text())["traceEvents"] if event["ph"] == "X"]

    def starts(rank, name):
        return sorted(event["ts"] for event in events if (event["pid"], event["name"]) == (rank + 1, name))

    for rank, stage in zip(report["ranks"], estimate["stages"], strict=True):
        assert sum(stage["seconds"].values()) == pytest.approx(step) and stage["seconds"]["bubble"] > 0
        calls = rank["fused_kernels"] | {name: each["calls"] for name, each in rank["collectives"].items()}
        assert {name: len(starts(rank["rank"], name)) for name in calls} == calls, "the update, but no evaluation"
        assert rank["host_waits"] == 2 * 2 + 1, "for the packed lengths in each pass, and for the update"
    assert starts(0, "Send") == starts(4, "Receive") and starts(4, "Send") == starts(0, "Receive")
    assert starts(0, "FlashAttentionScore")[0] < starts(4, "FlashAttentionScore")[0]
    assert starts(4, "FlashAttentionScoreGrad")[0] < starts(0, "FlashAttentionScoreGrad")[0]
    assert not [*Path("out").rglob("*.ir"), *Path("out").rglob("*.pb")]


def test_aicpu_operators_are_told_from_the_rest_of_the_older_interface():
    older = ["AddN", "ReduceSum", "SliceGrad", "TensorScatterElements"]
    assert aicpu_operators(older, "Ascend910B1") == ["SliceGrad", "TensorScatterElements"]
    assert aicpu_operators(older, "Ascend910A") == ["SliceGrad"]


def test_both_stages_compile_with_fused_kernels_and_no_data():
    code, report = rehearse(
        "qwen3_moe/tiny",
        "--train_dataset.data_loader.data_files",
        "absent.json",
        "--output_dir",
        "out",
        "--do_eval",
        True,
        "--context.ascend_config.parallel_speed_up_json_path",
        "absent_too.json",
        "--chip",
        "Ascend910B4",
    )
    assert (code, report["fits"], [rank["rank"] for rank in report["ranks"]]) == (0, True, [0, 4])
    assert all(name in " ".join(report["notes"]) for name in ("absent.json", "absent_too.json"))
    for rank in report["ranks"]:
        kernels = {
            "FlashAttentionScore",
            "GroupedMatmul",
            "MoeTokenPermute",
            "RmsNorm",
            "RotaryPositionEmbedding",
            "Swiglu",
            "AdamW",
        }
        assert kernels <= rank["fused_kernels"].keys() and rank["peak_memory_mib"] > 0
        assert {"AllGather", "ReduceScatter", "Send", "Receive"} <= rank["collectives"].keys()
        assert rank["host_operators"] == ["TensorToScalar", "TensorToTuple"]
        assert rank["slow_operators"] == ["AddN", "GetNext", "StridedSlice", "TensorMove"], "the compiler's own"
        assert rank["aicpu_operators"] == []
        assert rank["host_reads"]["TensorToScalar"] == 1 and rank["host_reads"]["TensorToTuple"] > 0
        # The hidden states and the balance loss cross in each of two micro-batches, and their gradients come back.
        assert rank["paired_transfers"] == {"train": 8, "eval": 4}
        fed = next(
            operation for operation in RankGraph(Path(rank["graph"])).operations() if operation.name == "GetNext"
        )
        assert {result.shape for result in fed.results} == {(2, 160), (2, 1)}, "only this shard's rows, and no mask"
    check_timeline(report)
    with Path("out/rehearsal/rank_0/execute_order/comm_execute_order.csv").open() as launches:
        groups = {row["group"] for row in csv.DictReader(launches)}
    # One more is allowed for, which only a tied table uses.
    assert f"for {len(groups) + 1} communication group(s)" in report["memory_cap_reason"]
    assert [path.name for path in Path("out").iterdir()] == ["rehearsal"]
    assert Path("out/rehearsal/strategy/strategy_rank_4.ckpt").stat().st_size


def test_a_later_stage_can_begin_by_writing_its_cache():
    words = ["llama/tiny", "--run_mode", "predict", "--predict_data", "Hello"]
    code, report = rehearse(*words, "--parallel_config.data_parallel", 1, "--parallel_config.model_parallel", 1)
    assert code == 0, report["errors"]
    assert [rank["paired_transfers"] for rank in report["ranks"]] == [{"prefill": 1, "decode": 1}] * 2
    assert report["estimated_step"] is None


HIDDEN, BALANCE = TensorType("bfloat16", (160, 64)), TensorType("float32", (1, 9))


def sends(peer, *tensors):
    return [Transfer("Send", peer, tensor) for tensor in tensors]


def receives(peer, *tensors):
    return [Transfer("Receive", peer, tensor) for tensor in tensors]


def test_transfers_pair_through_and_past_a_middle_stage_whichever_stages_were_compiled():
    stages = {
        0: sends(1, HIDDEN) + sends(2, BALANCE) + receives(1, HIDDEN),
        1: receives(0, HIDDEN) + sends(2, HIDDEN) + receives(2, HIDDEN) + sends(0, HIDDEN),
        2: receives(0, BALANCE) + receives(1, HIDDEN) + sends(1, HIDDEN),
    }
    for compiled in ([0, 1, 2], [0, 1], [0, 2], [1]):
        assert pairing_problems("train", {stage: stages[stage] for stage in compiled}) == []


@pytest.mark.parametrize(
    ("sent", "mismatch"),
    [
        ([HIDDEN], "sends 1 tensor(s) to stage 1, which receives 2; Send 2 is missing, but its Receive is float32"),
        ([HIDDEN, BALANCE, HIDDEN], "Send 3 is bfloat16 [160, 64], but its Receive is missing"),
        ([BALANCE, HIDDEN], "Send 1 is float32 [1, 9], but its Receive is bfloat16 [160, 64]"),
        ([HIDDEN, BALANCE._replace(dtype="int32")], "Send 2 is int32 [1, 9]"),
        ([HIDDEN, BALANCE._replace(shape=(9, 1))], "Send 2 is float32 [9, 1]"),
    ],
)
def test_a_wrong_count_order_dtype_or_shape_is_named(sent, mismatch):
    (problem,) = pairing_problems("eval", {0: sends(1, *sent), 1: receives(0, HIDDEN, BALANCE)})
    assert problem.startswith("The eval graph's") and "stage 0 sends" in problem and mismatch in problem


def test_stages_that_wait_for_each_other_in_a_ring_would_hang():
    stages = {
        0: sends(2, BALANCE) + sends(1, HIDDEN),
        1: receives(0, HIDDEN) + sends(2, HIDDEN),
        2: receives(1, HIDDEN) + receives(0, BALANCE),
    }
    (problem,) = pairing_problems("prefill", stages)
    assert "would hang, as stage 0 waits to send float32 [1, 9] to stage 2, while stage 1 waits to receive" in problem


def test_launches_are_shared_out_among_the_graphs_that_made_them():
    train = [Operation(name, {}, ()) for name in ("Send", "MatMul", "Receive")]
    step, evaluation = sends(1, HIDDEN) + receives(1, HIDDEN), sends(1, BALANCE)
    assert by_graph(step + evaluation, {"train": train, "eval": train[:1]}) == {"train": step, "eval": evaluation}


def test_recomputation_lowers_the_peak_and_a_small_cap_does_not_fit():
    words = ["llama/tiny", "--use_parallel", False, "--batch_size", 32, "--model.model_config.num_hidden_layers", 4]
    words += ["--model.model_config.use_flash_attention", False, "--context.max_device_memory", "0.01GB"]
    (code, plain), (_, recomputed) = rehearse(*words), rehearse(*words, "--recompute_config.recompute", True)
    assert (code, plain["fits"]) == (1, False) and "does not fit" in plain["errors"][0]
    assert plain["ranks"][0]["paired_transfers"] == {}
    assert "FlashAttentionScore" not in plain["ranks"][0]["fused_kernels"]
    assert "use_flash_attention is False" in " ".join(plain["notes"])
    once, twice = (each["estimated_step"]["stages"][0]["seconds"]["matrix"] for each in (plain, recomputed))
    assert 1.2 < twice / once < 4 / 3 + 0.02, "the layers' forward pass is a third of their work"
    assert recomputed["ranks"][0]["peak_memory_mib"] < 0.8 * plain["ranks"][0]["peak_memory_mib"]


def test_a_first_generation_card_gets_the_portable_forms_and_no_bfloat16():
    words = [
        "qwen3_moe/tiny",
        "--chip",
        "Ascend910A",
        "--use_parallel",
        False,
        "--model.model_config.num_hidden_layers",
        1,
    ]
    code, report = rehearse(*words)
    assert code == 2 and "compute_dtype: first-generation 910 cards have no bfloat16" in report["errors"][0]
    code, report = rehearse(*words, "--model.model_config.compute_dtype", "float16")
    assert (code, report["ranks"][0]["fused_kernels"]) == (0, {})


def dry_run_of_the_trainer(ranks, overrides):
    """`mindtrain run` refuses the dry run, so this goes round it, to take the loop's Ascend branches."""
    script = (
        "import mindspore; from mindtrain.config.recipe import load_recipe\n"
        "from mindtrain.training.job import prepare_job; from mindtrain.training.trainer import Trainer\n"
        "mindspore.runtime.dispatch_threads_num(2)\n"
        f"Trainer(prepare_job(load_recipe('qwen3/tiny', {overrides!r}), {ranks})).run()"
    )
    simulation = {"MS_SIMULATION_LEVEL": "1", "RANK_ID": "0", "RANK_SIZE": str(ranks)}
    environment = toolkit.compiler_environment() | simulation
    finished = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=300)
    assert finished.returncode == 0, finished.stderr[-2000:].decode()


def test_with_data_sinking_the_loop_logs_every_step_and_pauses_to_save():
    keys = {"use_parallel": False, "runner_config.batch_size": 4, "runner_config.sink_size": 4}
    dry_run_of_the_trainer(1, keys | {"output_dir": "out", "callbacks.1.save_checkpoint_steps": 7})
    steps = metrics("out")
    waits = [
        step["step"] for step, following in zip(steps, steps[1:]) if step["step_seconds"] != following["step_seconds"]
    ]
    assert len(steps) == 10 and waits == [4, 7]
    assert sorted(path.name for path in Path("out/checkpoint").iterdir()) == ["sft-00000007", "sft-00000010"]


def test_only_save_strategy_stops_after_compiling():
    dry_run_of_the_trainer(8, {"output_dir": "out", "only_save_strategy": True})
    assert "layers.0.attention.out" in ms.parallel.build_searched_strategy("out/strategy/strategy_rank_0.ckpt")
    assert not Path("out/metrics.jsonl").exists() and not Path("out/checkpoint").exists()


def test_no_compiler_is_a_clear_message(tmp_path):
    code, report = rehearse("quickstart", env=os.environ | {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)})
    assert code == 1 and "needs a C++ compiler" in report["errors"][0]


def test_the_stand_in_steps_aside_for_a_real_toolkit(tmp_path, monkeypatch, caplog):
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64" / "libascendcl.so").touch()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert toolkit.compiler_environment() | {"PYTHONPATH": ""} == os.environ | {"PYTHONPATH": ""}
    assert "untested" in caplog.text


@pytest.mark.parametrize(
    ("head_dim", "documents", "dtype", "form", "note"),
    [
        (64, 1, ms.bfloat16, FlashAttention, ""),
        (40, 9, ms.float16, PackedFlashAttention, "pads head size 40"),
        (64, 1, ms.float32, PortableAttention, "compute_dtype is float32"),
        (528, 1, ms.bfloat16, PortableAttention, "head size 528 is above 512"),
        (64, 1025, ms.bfloat16, PortableAttention, "a row holds 1025 samples"),
    ],
)
def test_attention_pads_or_falls_back_with_a_reason(head_dim, documents, dtype, form, note):
    choice = KernelChoice("Ascend910B1")
    shape, mask = AttentionShape(4, head_dim, 2, 2048, 2048), CausalMask(RowShape(2048, documents))
    assert type(attention(choice, shape, mask, dtype, ms.float32)) is form
    assert note in "".join(choice.notes) and bool(choice.notes) == bool(note)


def test_dropout_keeps_its_rate_whatever_the_split_and_is_off_for_seed_0():
    ms.set_context(mode=ms.GRAPH_MODE)
    seeds = ms.Tensor([[12345], [12347], [0]], ms.int32)
    full, upper = (
        HashedDropout(0.25, 0, lines, 250, ms.float32)(ms.ops.ones((3 * len(lines), 250)), seeds)
        .asnumpy()
        .reshape(3, -1, 250)
        for lines in (range(256), range(128, 256))
    )
    assert np.unique(full[:2]).tolist() == pytest.approx([0, 4 / 3]) and (full[2] == 1).all()
    assert (full[0] == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert ((full[0] == 0) & (full[1] == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    assert (upper == full[:, 128:]).all()
