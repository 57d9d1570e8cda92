"""What a layer states and owns: its weights' names, its logical matrices, an adapter's weights, and its own state."""

import json
import re
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
from helpers import cpu_engine, random_samples, ready_job, small_recipe, torch_loss, torch_model, values
from layouts import as_flags, settings_of

from mindtrain import registry
from mindtrain.checkpoint.sources import specs_of
from mindtrain.cli import main
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.grouped_matmul import PortableGroupedMatmul
from mindtrain.layers.linear import FusedLinear, GroupedLinear, Linear
from mindtrain.layers.setup import Precision, Setup
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.rows import RowShape

SETTINGS = "model.model_config"
ADAPTED = {
    "register_path": str(Path(__file__).with_name("adapted")),
    f"{SETTINGS}.type": "AdaptedConfig",
    f"{SETTINGS}.attention_bias": True,
}
SETUP = Setup(Mesh(Layout(1, 1, 1)), KernelChoice(), Precision(), RowShape(4))


def under(prefix, names):
    return {f"{prefix}.{name}" for name in names.split()}


QKV = under("attention", "q k v out")
QKV_BIASES, HEAD_NORMS = {f"{name}_bias" for name in QKV}, under("attention", "q_norm k_norm")
NORMS = {"attention_norm.weight", "mlp_norm.weight"}
GPT_BLOCK = NORMS | QKV | {"attention_norm.bias", "mlp_norm.bias"} | under("mlp", "up up_bias down down_bias")
GATES, GATED_MLP = {"add_attention.gate", "add_mlp.gate"}, under("mlp", "gate_up down")
# For each family, the names that released checkpoints give its weights: those in each stack of layers, and the rest.
RELEASED_NAMES = {
    "llama": {
        "layers": NORMS | QKV | QKV_BIASES | GATED_MLP | under("mlp", "gate_up_bias down_bias"),
        "": {"embedding.weight", "norm.weight", "head.weight"},
    },
    "qwen3_moe": {
        "layers": NORMS | QKV | HEAD_NORMS | under("mlp", "experts.gate_up experts.down router.weight"),
        "": {"embedding.weight", "norm.weight", "head.weight"},
    },
    "bloom": {
        "layers": GPT_BLOCK | QKV_BIASES,
        "": {"embedding.weight", "head.score"} | under("embedding_norm", "weight bias") | under("norm", "weight bias"),
    },
    "pangu_alpha": {
        "layers": GPT_BLOCK | QKV_BIASES,
        "": {"embedding.weight", "position_embedding.weight", "query_embedding.weight", "norm.weight", "norm.bias"},
    },
    "mllama": {
        "layers": NORMS | QKV | HEAD_NORMS | GATED_MLP | GATES,
        "vision.layers": GPT_BLOCK,
        "vision.global_layers": GPT_BLOCK | GATES,
        "": {"embedding.weight", "norm.weight", "head.weight", "projector.weight", "projector.bias"}
        | under("vision", "norm.weight norm.bias tiles.weight tiles.gate")
        | under("vision.patches", "weight class_token of_tile tile_gate of_position of_tile_and_position")
        | under("vision.patches", "position_gate norm_weight norm_bias"),
    },
}


@pytest.fixture(autouse=True)
def _forget_the_adapted_model():
    yield
    registry.forget_user_code()


@pytest.mark.parametrize("family", RELEASED_NAMES)
def test_weights_keep_the_names_of_released_checkpoints(family):
    biases = {f"{SETTINGS}.{key}": True for key in ("attention_bias", "mlp_bias") if family == "llama"}
    found = {}
    for stored in specs_of(ready_job(f"{family}/tiny", biases | {"context.device_target": "CPU"}).meta_model):
        *stack, name = re.split(r"\.\d+\.", stored)
        found.setdefault("".join(stack), set()).add(name)
    assert found == RELEASED_NAMES[family]


def random_weights(linear):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=weight.shape).astype("f") for name, weight in linear.weights().items()}


@pytest.mark.parametrize(
    "linear, expert",
    [
        (Linear(SETUP, "up", 5, 3, "column"), None),
        (FusedLinear(SETUP, 5, 3, ("gate", "up")), None),
        (GroupedLinear(SETUP, ("gate", "up"), 5, 3, "column", 4, 2, PortableGroupedMatmul()), 2),
        (GroupedLinear(SETUP, ("down",), 5, 3, "row", 4, 2, PortableGroupedMatmul()), 1),
    ],
    ids=["alone", "fused", "fused experts", "experts"],
)
def test_a_projection_computes_the_products_with_its_logical_matrices(linear, expert):
    weights, x = random_weights(linear), np.random.default_rng(1).normal(size=(2, 5)).astype("f")
    own = [linear.values_of(each, weights[linear.weight_name]) for each in linear.matrices() if each.expert == expert]
    groups = () if expert is None else (ms.Tensor([expert], ms.int32),)
    result = linear.construct(ms.Tensor(x), {name: ms.Tensor(array) for name, array in weights.items()}, *groups)
    np.testing.assert_allclose(result.asnumpy(), x @ np.concatenate(own).T, rtol=1e-5, atol=1e-6)


def test_an_adapters_weights_train_and_a_layers_state_follows_the_steps_figures(tmp_path):
    samples = random_samples([9, 5, 6, 7])
    keys = {"runner_config.gradient_accumulation_steps": 2, f"{SETTINGS}.initializer_range": 0.1}
    engine, state = cpu_engine(small_recipe(tmp_path, samples, ADAPTED | keys))
    assert len(engine.model.backbone.layers[0].attention.weights()) == 16

    start, reference = values(state), torch_model("qwen3", num_hidden_layers=1, attention_bias=True, rope_scaling=None)
    ours = {name: torch.tensor(array, requires_grad=True) for name, array in start.items()}
    theirs = {}
    for name, weight in ours.items():
        if name.endswith(("_a", "_b", "offset")):
            continue
        if f"{name}_a" in ours:
            weight = weight + ours[f"{name}_b"] @ ours[f"{name}_a"]
        stored = engine.model.weight_table.stored_as(name)
        theirs |= zip(stored.names, weight.permute(1, 2, 0) if stored.axes else [weight])
    loss = torch_loss(lambda ids: torch.func.functional_call(reference, theirs, ids), samples[:2])
    loss.backward()

    first = engine.train(0).asnumpy()[0]
    assert first == pytest.approx(loss.item(), rel=1e-5)
    gradients = values(state, "gradient/")
    assert set(start) - set(gradients) == {"layers.0.shift.offset"}
    for name in ("q_a", "k_b", "out_a", "out_b"):
        expected = ours[f"layers.0.attention.{name}"].grad
        np.testing.assert_allclose(gradients[f"layers.0.attention.{name}"], expected, rtol=1e-3, atol=1e-6)
    second = engine.train(1).asnumpy()[0]
    np.testing.assert_allclose(values(state)["layers.0.shift.offset"], 0.01 * (first + second), rtol=1e-5)
    assert "layers.0.shift.offset" in state.slices_to_save()


def test_the_zero_bubble_schedule_is_refused_for_matrices_that_are_not_ours():
    keys = settings_of("qwen3 pp zero_bubble deep")
    ready_job("qwen3/tiny", keys)
    with pytest.raises(InputError, match="zero_bubble_v can get the gradients wrong .* as LowRank"):
        ready_job("qwen3/tiny", keys | ADAPTED)


def test_an_adapter_and_a_layers_state_are_right_when_tensors_and_stages_are_split(capsys):
    """The two ranks of a stage also share one KV head, and a vocabulary of an odd size."""
    flags = as_flags(settings_of("qwen3 sp pp tied odd_sizes") | ADAPTED | {"do_eval": False})
    code = main(["verify", "--json", "--config=qwen3/tiny", *flags])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["errors"], report["ok"]) == (0, [], True)
