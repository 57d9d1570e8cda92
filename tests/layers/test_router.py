"""Every router key, against the formulas written out token by token."""

import math

import mindspore as ms
import numpy as np
import pytest
from helpers import FAMILIES, cpu_engine, random_samples, ready_job, small_recipe, torch_model

from mindtrain.config.schema import parse
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.router import Router
from mindtrain.layers.setup import Precision, Setup
from mindtrain.models import Qwen3MoeConfig
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.rows import RowShape

EXPERTS, CHOICES = 6, 2
LOGITS = np.random.default_rng(0).normal(size=(2, 32, EXPERTS)).astype(np.float32) + np.linspace(
    1.5, 0, EXPERTS, dtype="f"
)


def route(logits, lengths, **keys):
    """Return each token's weight for each expert, and the balance loss."""
    rows, length, _ = logits.shape
    layout = Layout(rows, 1, rows, row_slices=2)
    routing = parse(Qwen3MoeConfig, FAMILIES["qwen3_moe"] | {"norm_topk_prob": False} | keys).routing(layout)
    mesh = Mesh(layout)
    router = Router(Setup(mesh, KernelChoice(), Precision(), RowShape(length)), EXPERTS, routing, mesh.hidden)
    router.gate.weight.set_data(ms.Tensor(np.eye(EXPERTS, dtype=np.float32)))
    ms.set_context(mode=ms.GRAPH_MODE)
    inputs = logits.reshape(-1, EXPERTS), np.int32(lengths)[:, None], np.full((rows, 1), 1 / rows, np.float32)
    routes, balance = (result.asnumpy() for result in router(*map(ms.Tensor, inputs)))
    dense = np.zeros((rows * length, EXPERTS))
    np.put_along_axis(dense, routes[:, CHOICES:].astype(int), routes[:, :CHOICES], 1)
    return dense.reshape(logits.shape), balance[0, 0].item()


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def is_chosen(logits):
    return logits >= np.sort(logits)[..., -CHOICES, None]


def balance_of(tokens, counted_over=None):
    shares = is_chosen(tokens if counted_over is None else counted_over).mean(0) / CHOICES
    return EXPERTS * (softmax(tokens).mean(0) * shares).sum()


def test_weights_are_scaled_probabilities_and_balance_is_per_row_without_padding():
    weights, balance = route(LOGITS, [32, 11], routed_scaling_factor=1.5)
    np.testing.assert_allclose(weights, 1.5 * softmax(LOGITS) * is_chosen(LOGITS), rtol=1e-5)
    assert balance == pytest.approx((balance_of(LOGITS[0]) + balance_of(LOGITS[1, :11])) / 2, rel=1e-5)


@pytest.mark.parametrize("keys", [{"norm_topk_prob": True}, {"moe_router_pre_softmax": False}])
def test_a_softmax_over_the_chosen_experts(keys):
    weights, _ = route(LOGITS, [32, 32], **keys)
    np.testing.assert_allclose(weights, softmax(np.where(is_chosen(LOGITS), LOGITS, -np.inf)), rtol=1e-5)


def test_a_row_padded_to_8_and_to_32_has_the_same_balance_loss():
    assert route(LOGITS[:1, :8], [5])[1] == pytest.approx(route(LOGITS[:1], [5])[1], rel=1e-6)


def test_sub_sequence_balance_weights_each_slice_by_its_tokens():
    _, balance = route(LOGITS[:1], [20], moe_router_load_balancing_type="sub_seq_aux_loss")
    assert balance == pytest.approx(0.8 * balance_of(LOGITS[0, :16]) + 0.2 * balance_of(LOGITS[0, 16:20]), rel=1e-5)


def test_batch_balance_counts_assignments_over_all_rows():
    _, balance = route(LOGITS, [32, 11], moe_router_load_balancing_type="gbs_aux_loss")
    everything = np.concatenate([LOGITS[0], LOGITS[1, :11]])
    assert balance == pytest.approx(
        (balance_of(LOGITS[0], everything) + balance_of(LOGITS[1, :11], everything)) / 2, rel=1e-5
    )


@pytest.mark.parametrize("policy", ["probs", "position"])
def test_an_expert_over_capacity_drops_by_the_policy(policy):
    logits = LOGITS.copy()
    logits[0, 8:] = logits[0, 0]  # equal weights must not overfill an expert
    lengths, capacity = [32, 25], math.ceil(32 * CHOICES / EXPERTS * 0.75)
    weights, _ = route(logits, lengths, capacity_factor=0.75, moe_token_drop_policy=policy)
    wanted, expected = softmax(logits) * is_chosen(logits), np.zeros(logits.shape)
    for row, expert in np.ndindex(2, EXPERTS):
        tokens = [token for token in range(lengths[row]) if wanted[row, token, expert]]
        if policy == "probs":
            tokens = [tokens[i] for i in np.argsort(-wanted[row, tokens, expert], kind="stable")]
        expected[row, tokens[:capacity], expert] = wanted[row, tokens[:capacity], expert]
    assert np.count_nonzero(expected[0]) < np.count_nonzero(wanted[0])
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_uniform_router_adds_coefficient_times_layers(tmp_path, accumulation):
    model = torch_model("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[], router_aux_loss_coef=0.5)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    model.save_pretrained(tmp_path / "model")
    overrides = {
        "model.model_config.moe_aux_loss_coeff": 0.03,
        "runner_config": {"batch_size": 2 // accumulation, "gradient_accumulation_steps": accumulation},
    }
    engine, _ = cpu_engine(small_recipe(tmp_path, random_samples([5, 14]), overrides))
    assert engine.model.figures[1].weight * engine.train(0).asnumpy()[1] == pytest.approx(0.03 * 2, rel=1e-5)


def test_changing_a_pretrained_router_is_warned_about(tmp_path, caplog):
    torch_model("qwen3_moe", tmp_path / "model")
    ready_job(small_recipe(tmp_path, random_samples([5])))
    assert "router" not in caplog.text
    ready_job(small_recipe(tmp_path, random_samples([5]), {"model.model_config.norm_topk_prob": False}))
    assert "changes the pretrained router: norm_topk_prob is False, not True" in caplog.text


def test_moe_config_is_the_older_spelling(tmp_path):
    older = {"expert_num": 4, "num_experts_chosen": 3, "capacity_factor": 1.5, "aux_loss_factor": 0.05}
    overrides = {
        "model.model_config.type": "qwen3_moe",
        "model.model_config.moe_intermediate_size": 8,
        "moe_config": older,
    }
    config = ready_job(small_recipe(tmp_path, random_samples([5]), overrides)).choice.config
    assert (config.num_experts, config.num_experts_per_tok, config.capacity_factor, config.balance_coefficient) == (
        4,
        3,
        1.5,
        0.05,
    )
