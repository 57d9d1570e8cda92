"""The optimiser contract: parameter groups, state of any shape, sums across slices, and the size of the state."""

import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from helpers import random_samples, ready_job, save_recipe, small_recipe, stored_tensors
from mindspore import Tensor, ops

from mindtrain import registry
from mindtrain.cli import main
from mindtrain.config.schema import Component
from mindtrain.errors import InputError, MindtrainError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.weights import WeightSpec, lazy_weight
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.slices import CompiledSplit, Placement, as_index, whole
from mindtrain.planning.fit import fit_of, meta_job
from mindtrain.planning.memory import MIB, estimate_memory
from mindtrain.tasks.counting import parameter_count
from mindtrain.training.optimizers import AdamW, Optimizer, Role, each
from mindtrain.training.optimizers.building import build_optimizer
from mindtrain.training.state import State, held_state

PLUGINS = str(Path(__file__).parents[1] / "plugins")
CHIP = "Ascend910B1"
ONE_DEVICE, SPLIT = Mesh(Layout(1, 1, 1)), Mesh(Layout(1, 1, 1, mp=2, partitioned=True), connect=False)


@registry.register("optimizer")
class SgdWithBuffers(Optimizer):
    """Written as the first release's docs show."""

    def __init__(self, weights, kernels, buffers: int = 0):
        super().__init__(weights, kernels)
        self.kept = [self.zeros(f"buffer_{number}") for number in range(buffers)]


@registry.register("optimizer")
class WholeCopies(Optimizer):
    def __init__(self, weights, kernels):
        super().__init__(weights, kernels)
        self.kept = self.whole_zeros("copy", lambda shape: shape)


@registry.register("optimizer")
class MatricesOnly(Optimizer):
    def __init__(self, weights, kernels):
        super().__init__(weights, kernels)
        self.make_groups(matrices=lambda name, spec: len(spec.shape) > 1)


@registry.register("optimizer")
class OwnParameter(Optimizer):
    def __init__(self, weights, kernels):
        super().__init__(weights, kernels)
        self.total = ms.Parameter(Tensor([0.0, 0.0]), name="total")


@registry.register("optimizer")
class OwnMomentum(Optimizer):
    """It makes its Parameters itself, as MindSpore's optimisers do."""

    def __init__(self, weights, kernels):
        super().__init__(weights, kernels)
        self.moments = ms.ParameterTuple(ms.Parameter(np.zeros(w.shape, "f"), f"moment.{w.name}") for w in weights)
        self.power = ms.Parameter(Tensor([1.0], ms.float32), name="power")

    def update(self, grads, rate, count):
        ops.assign(self.power, self.power * 0.5)
        return each(ops.partial(self.one, rate / (1 - self.power)), self.weights, self.moments, grads)

    def one(self, rate, weight, moment, grad):
        ops.assign(moment, 0.5 * moment + 0.5 * grad)
        return ops.assign(weight, weight - rate * moment)


@pytest.fixture
def plugins():
    registry.import_user_code(PLUGINS)
    yield
    registry.forget_user_code()


def weight(name, shape, role=Role.MATRIX, split=None, copy_of=None):
    spec = WeightSpec(shape, split or (None,) * len(shape), 0, 0, role, copy_of=copy_of)
    made = lazy_weight(spec, ms.float32)
    made.name = name
    return made


def plain(*weights):
    return Optimizer(list(weights) or [weight("q", (4, 6)), weight("norm", (4,), Role.GAIN)], KernelChoice())


def update(optimizer, gradients, rate, count):
    ms.set_context(mode=ms.GRAPH_MODE)
    optimizer(ms.mutable(tuple(map(Tensor, gradients))), Tensor(np.float32(rate)), Tensor(np.int32(count)))


def test_groups_go_by_role_or_by_a_test_and_may_be_empty():
    table = weight("embedding", (8, 4), Role.EMBEDDING)
    weights = [weight("q", (4, 4)), weight("norm", (4,), Role.GAIN), weight("head", (8, 4), Role.HEAD, copy_of=table)]
    optimizer = plain(*weights)
    groups = optimizer.make_groups(
        inner=(Role.MATRIX, Role.GAIN), heads=Role.HEAD, tables=lambda name, spec: name == "embedding"
    )
    assert [group.pick("abc") for group in groups] == [("a", "b"), (), ("c",)]
    optimizer.zeros("m", groups[0]), optimizer.zeros("m", groups[2])
    assert list(optimizer.state_tensors) == ["m/q", "m/norm", "m/embedding"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda it: it.make_groups(matrices=Role.MATRIX), r"norm, whose role is GAIN, in none of .*\(matrices\)"),
        (lambda it: it.make_groups(a=Role.MATRIX, b=lambda *_: True), r"q, .* more than one group \(a, b\)"),
        (lambda it: (it.zeros("m"), it.whole_zeros("m", lambda _: ())), "makes the state m/q twice"),
        (lambda it: it.zeros("accu_grads"), "calls some state 'accu_grads'"),
        (lambda it: it.zeros("a/b"), "no slash"),
        (lambda _: build_optimizer(Component(type="OwnParameter"), [], KernelChoice(), SPLIT), "'total' itself"),
    ],
    ids=["no group", "two groups", "twice", "reserved", "slash", "unsaved"],
)
def test_a_mistake_in_an_optimiser_is_refused(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(plain())


def test_a_resume_that_would_reset_an_optimisers_own_number_is_refused():
    manifest = SimpleNamespace(tensors={}, progress=SimpleNamespace(scalars={"update_count": 3}))
    state = State({}, {}, {"own/power": ms.Parameter(Tensor([1.0]), name="power")})
    with pytest.raises(InputError, match="lacks own/power"):
        state.resume_from(SimpleNamespace(folder="saved", manifest=manifest))


def test_an_optimisers_own_parameters_survive_a_resume(tmp_path):
    saving = [{"type": "CheckpointMonitor", "prefix": "run", "save_checkpoint_steps": 1}]
    keys = {"optimizer": {"type": "OwnMomentum"}, "callbacks": saving, "lr_schedule.learning_rate": 0.1}
    run = ["run", "--config", save_recipe(small_recipe(tmp_path, random_samples([9, 7]), keys))]
    assert main(run) == 0
    assert (
        main([*run, "--load_checkpoint=output/checkpoint/run-00000001", "--resume_training=True", "--output_dir=b"])
        == 0
    )
    whole_run, resumed = (stored_tensors(f"{folder}/checkpoint/run-00000002") for folder in ("output", "b"))
    assert whole_run["own/moment.norm.weight"].any()
    assert all((resumed[name] == tensor).all() for name, tensor in whole_run.items())


def test_check_names_a_weight_that_is_in_no_group(tmp_path, capsys):
    recipe = small_recipe(tmp_path, [{"input_ids": [1, 2, 3]}], {"optimizer": {"type": "MatricesOnly"}})
    assert main(["check", "--json", "--config", save_recipe(recipe)]) == 2
    assert "MatricesOnly puts layers.0.attention_norm.weight" in json.loads(capsys.readouterr().out)["errors"][0]


def test_adamw_decays_matrices_and_tables_but_not_gains_or_biases():
    roles = [role for role in Role if role not in (Role.STATE, Role.CACHE)]
    optimizer = AdamW([weight(role.value, (2,), role) for role in roles], KernelChoice(), weight_decay=0.5)
    optimizer.init_parameters_data()
    for own in optimizer.weights:
        own.set_data(Tensor(np.ones(2, np.float32)))
    update(optimizer, [np.zeros(2, np.float32)] * len(roles), 0.1, 0)
    decayed = dict.fromkeys(("matrix", "embedding", "head", "router"), 0.95)
    assert {own.name: own.asnumpy()[0] for own in optimizer.weights} == pytest.approx(decayed | {"gain": 1, "bias": 1})


def test_an_update_of_whole_matrices_follows_its_formula_with_an_empty_group(plugins):
    optimizer = build_optimizer(Component(type="Orthogonal"), [weight("q", (4, 2, 3))], KernelChoice(), ONE_DEVICE)
    optimizer.init_parameters_data()
    expected = momentum = 0
    for count, gradient in enumerate(np.random.default_rng(0).normal(size=(2, 4, 2, 3)).astype(np.float32)):
        update(optimizer, [gradient], 0.1, count)
        momentum = 0.9 * momentum + gradient.reshape(4, 6)
        x = momentum / np.linalg.norm(gradient)
        expected = expected - 0.1 * (1.5 * x - 0.5 * x @ x.T @ x)
    np.testing.assert_allclose(optimizer.weights[0].asnumpy().reshape(4, 6), expected, atol=1e-6)


def test_a_sum_of_a_tensor_of_another_shape_is_refused_even_on_one_device():
    class SumsRows(Optimizer):
        def update(self, grads, rate, count):
            return each(self.one, self.parts, self.weights, grads)

        def one(self, part, weight, grad):
            return ops.assign(weight, weight - part.sum(grad.sum(1)))

    optimizer = SumsRows([weight("q", (4, 6))], KernelChoice())
    optimizer.parts = optimizer.slices_of(ONE_DEVICE)
    with pytest.raises(ValueError, match="shaped like q"):
        update(optimizer, [np.ones((4, 6), np.float32)], 0.1, 0)


def test_slices_are_put_in_their_places_and_taken_back():
    """Eight ranks hold two copies of a weight, which tensor parallelism and the optimiser each cut in two."""
    layout = Layout(4, 1, 1, dp=4, mp=2, sharded_optimizer=True, partitioned=True)
    values, joined = np.arange(48, dtype=np.float32).reshape(4, 3, 4), 0
    for rank in range(8):
        placement = CompiledSplit((4, 2), (-1, -1, 0), rank // 2 % 2, 2).placement(values.shape, rank)
        optimizer = plain(weight("q", values.shape, split=(None, None, "mp")))
        (part,) = optimizer.slices_of(Mesh(layout, rank, connect=False))
        part.locate(placement)
        part.original = own = Tensor(values[as_index(placement.region)].copy())
        np.testing.assert_array_equal(part.own_part(Tensor(values)).asnumpy(), own.asnumpy())
        for cut in part.cuts:
            own = cut.among_zeros(own)
        joined = joined + own.asnumpy() * part.share.asnumpy()
    np.testing.assert_array_equal(joined, values)
    with pytest.raises(MindtrainError, match="split axis 1 of q"):
        part.locate(replace(placement, region=((0, 4), (0, 1), (0, 4))))


def test_whole_state_is_saved_by_the_first_rank_of_the_stage_that_owns_its_weight():
    layout, table = Layout(2, 2, 1, dp=2, pp=2, partitioned=True), weight("embedding", (8, 4))
    last = plain(weight("norm", (4,)), weight("head", (8, 4), copy_of=table))
    savers = []
    for rank, optimizer in enumerate([plain(table), plain(table), last, last]):
        if not optimizer.state_tensors:
            optimizer.whole_zeros("total", lambda _: ())
        held = {}
        for name, state in optimizer.state_tensors.items():
            held |= held_state(name, state, {}, rank, layout)
        savers += [(name, rank, part.shape) for name, part in State({}, held, {}).slices_to_save().items()]
    assert savers == [("total/embedding", 0, (1,)), ("total/norm", 2, (1,))]


def test_state_that_was_left_unsliced_or_was_saved_in_another_shape_is_refused():
    optimizer = plain(weight("q", (4, 6)))
    optimizer.zeros("m")
    halved, layout = {"q": CompiledSplit((2,), (0, -1))}, Layout(1, 1, 1, mp=2, partitioned=True)
    with pytest.raises(InputError, match=r"should hold \(2, 6\) of the state m/q"):
        held_state("m/q", optimizer.state_tensors["m/q"], halved, 0, layout)

    held = held_state("m/q", optimizer.state_tensors["m/q"], None, 0, Layout(1, 1, 1))["m/q"]
    assert held.placement == Placement((4, 6), whole((4, 6)), True)
    manifest = SimpleNamespace(tensors={"m/q": SimpleNamespace(shape=(8, 6))}, progress=SimpleNamespace(scalars={}))
    saved = SimpleNamespace(folder="run", manifest=manifest)
    with pytest.raises(InputError, match=r"m/q has the shape \(4, 6\), but \(8, 6\) in run"):
        State({}, {"m/q": held}, {}).resume_from(saved)


def sized_job(folder, optimizer, shards):
    """A model of 134 million parameters, all in float32, whose optimiser is sharded `shards` ways."""
    keys = {
        "optimizer": optimizer,
        "context.device_target": "Ascend",
        "model.model_config.vocab_size": 2**16,
        "model.model_config.hidden_size": 1024,
        "model.model_config.compute_dtype": "float32",
        "use_parallel": True,
        "parallel_config.data_parallel": shards,
        "parallel.enable_parallel_optimizer": True,
        "parallel.parallel_optimizer_config.parallel_optimizer_threshold": 0,
    }
    return meta_job(small_recipe(folder, [], keys), shards, CHIP)


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize(
    ("optimizer", "sliced", "unsliced"),
    [
        ({"type": "SgdWithBuffers"}, 4, 0),
        ({"type": "SgdWithBuffers", "buffers": 1}, 8, 0),
        ({"type": "AdamW"}, 12, 0),
        ({"type": "WholeCopies"}, 4, 4),
    ],
    ids=["sgd", "momentum", "adamw", "whole"],
)
def test_the_estimate_counts_the_optimisers_own_state(tmp_path, optimizer, sliced, unsliced, shards):
    job = sized_job(tmp_path, optimizer, shards)
    expected = math.ceil(parameter_count(job.meta_model) * (sliced / shards + unsliced) / MIB)
    assert estimate_memory(job)[0].state_mib == expected <= fit_of(job, CHIP, 1).least_mib


def test_sizing_leaves_the_models_weights_as_they_were(tmp_path):
    job = ready_job(small_recipe(tmp_path, [{"input_ids": [1, 2, 3]}]))
    names = [own.name for own in job.meta_model.get_parameters()]
    estimate_memory(job)
    weights = list(job.meta_model.get_parameters())
    assert [own.name for own in weights] == names
    assert all(own.has_init and not getattr(own.param_info, "cloned_obj", None) for own in weights)
