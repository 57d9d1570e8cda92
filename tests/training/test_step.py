"""The loss's weighting, the loss scale, and the optimisers."""

import mindspore as ms
import numpy as np
import pytest
from helpers import cpu_engine, random_samples, relative_error, small_recipe, torch_loss, torch_model, values

from mindtrain.config.parallelism import Recompute
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.setup import Precision, Setup
from mindtrain.models.base import Figure, Model
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.pipeline import PipelinePlan
from mindtrain.rows import RowShape
from mindtrain.tasks import CausalLanguageModelling
from mindtrain.tasks.network import Network
from mindtrain.training.loss_scale import DynamicScale, LossScale
from mindtrain.training.optimizers import AdamW, FP32StateAdamWeightDecay
from mindtrain.training.step import StepParts, Update

ONE_AND_NINE_TARGETS = [
    {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
    {"input_ids": list(range(10, 20)), "labels": list(range(10, 20))},
]


@pytest.mark.parametrize(
    "overrides",
    [
        {"runner_config.batch_size": 2},
        {"runner_config.gradient_accumulation_steps": 2},
        {"runner_config.gradient_accumulation_steps": 2, "context.mode": 1},
    ],
    ids=["batch", "accumulation", "pynative"],
)
def test_rows_with_unequal_targets_give_the_mean_over_targets(tmp_path, overrides):
    reference = torch_model("llama", tmp_path / "model", num_hidden_layers=1)
    engine, state = cpu_engine(small_recipe(tmp_path, ONE_AND_NINE_TARGETS, overrides))
    loss = torch_loss(reference, ONE_AND_NINE_TARGETS)
    loss.backward()
    assert engine.train(0).asnumpy()[0] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(values(state, "gradient/")["embedding.weight"], reference.lm_head.weight.grad) < 1e-4


def test_a_kept_remainder_is_a_plain_smaller_batch(tmp_path):
    reference, samples = (
        torch_model("llama", tmp_path / "model", num_hidden_layers=1),
        random_samples([4, 9, 6, 12, 3, 15]),
    )
    overrides = {
        "runner_config.gradient_accumulation_steps": 4,
        "train_dataset.drop_remainder": False,
        "lr_schedule.learning_rate": 0,
    }
    engine, state = cpu_engine(small_recipe(tmp_path, samples, overrides))
    assert engine.job.total_steps == 2
    engine.train(0)
    engine.train(1)
    torch_loss(reference, samples[4:]).backward()
    assert relative_error(values(state, "gradient/")["embedding.weight"], reference.lm_head.weight.grad) < 1e-4


class OneWeight(Model):
    figures, weight_table = (Figure("lm_loss", 1.0),), None

    def __init__(self, dtype):
        super().__init__()
        self.weight = Setup(Mesh(Layout(1, 1, 1)), KernelChoice(), Precision(), RowShape(1)).matrix(
            (1, 4), (None, None), dtype
        )

    def sections(self):
        return [], [self], []


def updater(optimizer_class, rates, dtype=ms.float32, scale=1.0, **options):
    """Return a function from a scaled gradient to (norm, rate, scale), and the optimiser, whose weight starts at 1."""
    ms.set_context(mode=ms.GRAPH_MODE)
    model = OneWeight(dtype)
    network = Network(model, CausalLanguageModelling(), PipelinePlan.of(1, 1, 0, Recompute()), ())
    optimizer = optimizer_class([model.weight], KernelChoice(), **options)
    parts = StepParts(network, optimizer, Mesh(Layout(1, 1, 1)), KernelChoice(), np.array(rates))
    update = Update(parts, LossScale(scale), ms.ParameterTuple([]), None)
    update.init_parameters_data()
    for weight in (*optimizer.weights, *optimizer.working):
        weight.set_data(ms.Tensor(np.ones((1, 4)), weight.dtype))

    def step(gradient):
        gradients = ms.mutable((ms.Tensor(np.full((1, 4), gradient), dtype),))
        return update(ms.Tensor(np.zeros((1, 1), np.float32)), gradients).asnumpy()[1:].tolist()

    return step, optimizer


def test_float16_weights_move_at_a_tiny_rate_and_a_large_gradient_has_a_finite_norm():
    step, optimizer = updater(AdamW, [5e-6], ms.float16)
    assert [step(300)[0] for _ in range(200)] == [600] * 200
    assert optimizer.weights[0].asnumpy()[0, 0] == pytest.approx(1 - 200 * 5e-6, abs=2e-5)
    assert optimizer.working[0].asnumpy()[0, 0] == np.float16(0.999)


def test_an_overflow_skips_the_update_and_the_schedule_and_halves_the_scale():
    scale = DynamicScale(type="DynamicLossScaleUpdateCell", loss_scale_value=1024, scale_window=2)
    step, optimizer = updater(AdamW, [0.125, 0.25, 0.5], scale=scale)
    assert step(np.inf) == [np.inf, 0.125, 1024]
    assert step(np.nan)[1:] == [0.125, 512]
    assert (optimizer.weights[0].asnumpy() == 1).all() and not optimizer.m[0].asnumpy().any()
    assert [step(256) for _ in range(3)] == [[2, 0.125, 256], [2, 0.25, 256], [1, 0.5, 512]]


def test_fp32_state_adam_has_no_bias_correction():
    step, optimizer = updater(FP32StateAdamWeightDecay, [0.01], beta2=0.95, eps=1e-3, weight_decay=0.1)
    weight, m, v = 1.0, 0.0, 0.0
    for gradient in (0.5, -0.2, 0.1):
        step(gradient)
        m, v = 0.9 * m + 0.1 * gradient, 0.95 * v + 0.05 * gradient**2
        weight -= 0.01 * (m / (v**0.5 + 1e-3) + 0.1 * weight)
    assert optimizer.weights[0].asnumpy()[0, 0] == pytest.approx(weight, abs=1e-6)
