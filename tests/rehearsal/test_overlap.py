"""The overlap options that a job is compiled with, and the virtual card's products with fused collectives."""

import json
from pathlib import Path

import pytest
import torch
from helpers import command, on_virtual_cards, relative_error, stored_tensors
from layouts import as_flags, settings_of
from test_card_kernels import Card

from mindtrain.config.recipe import load_recipe
from mindtrain.parallel.device import speed_up_problems
from mindtrain.parallel.layout import plan_layout
from mindtrain.parallel.overlap import speed_up_options
from mindtrain.rehearsal.card.calls import run_aclnn_together
from mindtrain.rehearsal.card.device import CardError

OWN_FILE, FUSION = "context.ascend_config.parallel_speed_up_json_path", "computation_communication_fusion_level"
REDUCTIONS, GATHERS = "grad_computation_allreduce_overlap", "computation_allgather_overlap"


def options(case, chip="Ascend910B1", keys=None):
    recipe = load_recipe("llama/tiny", settings_of(f"llama {case}") | (keys or {}))
    return speed_up_options(recipe, plan_layout(recipe, None), chip)


def test_matmuls_are_fused_only_within_canns_limits_and_over_enough_micro_batches():
    assert options("sp pp4")[FUSION] == 3
    assert options("sp pp4", keys={"parallel_config.model_parallel": 16})[FUSION] == 0
    assert [options("sp pp4", chip)[FUSION] for chip in ("Ascend910A", "Ascend910_9391", None)] == [0, 0, 0]
    assert options("mp pp4")[FUSION] == options("sp pp")[FUSION] == 0


@pytest.mark.parametrize(
    ("case", "chosen"),
    [("", []), ("shard", [REDUCTIONS]), ("shard accumulate", [GATHERS]), ("shard accumulate recompute regather", [])],
)
def test_each_overlap_is_on_only_where_it_gains(case, chosen):
    assert [name for name, value in options(case).items() if value] == chosen


def test_a_recipes_own_file_wins_key_by_key_under_either_name():
    Path("own.json").write_text(json.dumps({"enable_opt_shard_comm_opt": False, "pp_1f1b_overlap": "AlltoAll"}))
    expected = {REDUCTIONS: False, GATHERS: False, FUSION: 3, "pp_1f1b_overlap": "AlltoAll"}
    assert options("sp pp4", keys={OWN_FILE: "own.json"}) == expected


@pytest.mark.parametrize(("text", "cause"), [("{", "is not JSON"), ("[]", "must hold one object")])
def test_a_file_that_is_not_an_object_is_named(text, cause):
    Path("own.json").write_text(text)
    (problem,) = speed_up_problems(load_recipe("llama/tiny", {OWN_FILE: "own.json"}).context)
    assert problem.startswith(OWN_FILE) and cause in problem


def together(name, arguments, cards=None):
    cards = cards or [Card() for _ in arguments]
    run_aclnn_together(name, [(card.device, *card.registers(own)) for card, own in zip(cards, arguments)])
    for card in cards:
        card.fetch()


def factors(ranks, inner=256, dtype=torch.bfloat16):
    """Small whole numbers, whose products and sums are exact in 16 bits."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-1, 2, (ranks, *shape), generator=generator).to(dtype) for shape in ((8, inner), (3, inner))]


def test_a_gather_is_fused_with_each_members_own_product():
    xs, weights = factors(4)
    outs, gathered = torch.zeros(4, 32, 3, dtype=xs.dtype), torch.zeros(4, 32, 256, dtype=xs.dtype)
    together("AllGatherMatmul", [[xs[n], weights[n].T, None, "mp", 0, 0, 1, outs[n], gathered[n]] for n in range(4)])
    assert (gathered == xs.flatten(0, 1)).all()
    assert torch.equal(outs.float(), torch.einsum("mk,rnk->rmn", xs.flatten(0, 1).float(), weights.float()))


def scatter(xs, weights, group="mp", operation="sum", cards=None):
    outs = torch.zeros(len(xs), 8 // len(xs), 3, dtype=xs.dtype)
    arguments = [[x, weight.T, None, group, operation, 0, 1, out] for x, weight, out in zip(xs, weights, outs)]
    together("MatmulReduceScatter", arguments, cards)
    return outs


def test_products_are_summed_and_scattered_by_rows():
    xs, weights = factors(4)
    assert torch.equal(
        scatter(xs, weights).flatten(0, 1).float(), torch.einsum("rmk,rnk->mn", xs.float(), weights.float())
    )


def test_a_fused_collective_is_refused_outside_canns_limits():
    cards = [Card(), Card()]
    scatter(*factors(2), cards=cards)
    for refused, rule in [
        (lambda: scatter(*factors(2, inner=255)), "inner size is from 256"),
        (lambda: scatter(*factors(2, dtype=torch.float32)), "x is float16 or bfloat16"),
        (lambda: scatter(*factors(3)), r"size is one of \(2, 4, 8\)"),
        (lambda: scatter(*factors(2), operation="max"), "operation is sum"),
        (lambda: scatter(*factors(2), cards=[Card("Ascend910A")] * 2), "first-generation"),
        (lambda: scatter(*factors(2), group="dp", cards=cards), "use one group"),
    ]:
        with pytest.raises(CardError, match=rule):
            refused()


@pytest.mark.slow
def test_a_job_with_fused_matmuls_learns_what_a_cpu_does():
    """`verify` is in float32, which is never fused."""
    Path("own.json").write_text(json.dumps({FUSION: 3}))
    keys = settings_of("llama sp shallow") | {"num_samples": 16, "tensorboard": False}
    keys |= {"model.model_config.hidden_size": 512, "model.model_config.intermediate_size": 512}
    recipe = ["--config=llama/tiny", *as_flags(keys)]
    words = ["-m", "mindtrain", "launch", "--workers=2", *recipe, "--output_dir=cards", f"--{OWN_FILE}=own.json"]
    finished = on_virtual_cards(*words, options=["--order=2", "--trace=trace.txt"])
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert all(f"aclnn{name}(" in Path("trace.txt").read_text() for name in ("AllGatherMatmul", "MatmulReduceScatter"))
    assert command("run", *recipe, "--output_dir=cpu", "--device_target=CPU").returncode == 0
    ours, theirs = (stored_tensors(max(Path(name, "checkpoint").iterdir())) for name in ("cards", "cpu"))
    # The moments are among these, so every gradient is compared.
    assert max(relative_error(ours[name], theirs[name]) for name in theirs) < 0.1
