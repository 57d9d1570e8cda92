"""Building a recipe's model and task for one rank: their precision, their pipeline stages and what is recomputed."""

import mindspore as ms
from mindspore import nn

from mindtrain import registry
from mindtrain.config.parallelism import ZERO_BUBBLE_V, Recompute
from mindtrain.config.schema import Component
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, Problems
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.stash import is_offloaded
from mindtrain.layers.base import stated
from mindtrain.layers.linear import ColumnLinears, Linear
from mindtrain.layers.setup import Generation, Precision, Setup
from mindtrain.models.base import SETTINGS_KEY, Model, ModelConfig
from mindtrain.models.language_model import LanguageModel
from mindtrain.models.selection import ModelChoice
from mindtrain.parallel.layout import Layout, as_written
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.pipeline import PipelinePlan
from mindtrain.rows import RowShape
from mindtrain.tasks.adapting import adapt
from mindtrain.tasks.base import Task
from mindtrain.tasks.checks import network_problems, schedule_problems, task_problems
from mindtrain.tasks.network import Network, TaskNetwork
from mindtrain.tasks.offload import mark_offloaded
from mindtrain.tasks.param_groups import mark_param_groups

_USUAL_TASK = "causal_lm"
_FIXED_TASK_DEFAULTS = {"reward": {"disable_dropout": False}}
"""The defaults that differ where a model's class fixes its task. MindRLHF's reward models train with dropout."""
_DTYPE_KEYS = {
    "compute": "compute_dtype",
    "norm": "layernorm_compute_dtype",
    "softmax": "softmax_compute_dtype",
    "rotary": "rotary_dtype",
    "router": "router_dense_type",
    "embedding": "embedding_init_type",
}


def task_section(asked: Component | None, model_class: type[Model]) -> Component:
    """Return the recipe's `task`. Unless it names a type, it has the one that follows from the model."""
    fixed = model_class.fixed_task
    implied = {"type": fixed or _USUAL_TASK, **_FIXED_TASK_DEFAULTS.get(fixed or "", {})}
    if asked is None:
        return Component.model_validate(implied)
    if has_own_loss(model_class):
        raise InputError(f"task: {model_class.__name__} computes its own loss in `construct`, so it takes no task.")
    if fixed == "reward" and asked.type == "mindrlhf_reward":
        # For such a class both names are one task, and a resumed run must not take them for two.
        asked = asked.model_copy(update={"type": fixed})
    if fixed and asked.type not in ("", fixed):
        raise InputError(
            f"task.type: it is {asked.type}, but {model_class.__name__} is for {fixed}. "
            "Remove model.arch to use the plain model."
        )
    return Component.model_validate(implied | asked.options | {"type": asked.type or implied["type"]})


def choose_task(asked: Component | None, model_class: type[Model]) -> Task:
    section = task_section(asked, model_class)
    try:
        task = registry.build("task", section, "task").for_model(model_class)
    except InputError as error:
        if asked is None or asked.type or model_class.fixed_task:
            raise
        # The keys were most likely meant for another task.
        implied = f"task.type: it is not given, so it is {section.type}. Choose from: {registry.choices('task')}."
        raise InputError(*error.problems, implied) from None
    if problems := list(task_problems(task)):
        raise InputError(*problems)
    return task


def build_network(
    recipe: Recipe,
    choice: ModelChoice,
    mesh: Mesh,
    kernels: KernelChoice,
    rows: RowShape,
    generation: Generation | None = None,
) -> Network:
    """Return the network with lazy zeros for weights, which costs no memory at any size."""
    config, layout = choice.config, mesh.layout
    problems, trains = Problems(), recipe.trains and not generation
    problems.add(*config.problems(layout, rows), *_token_problems(layout, rows), *_dtype_problems(config, kernels))
    with problems.collect():
        plan = _training_plan(recipe, config, layout, kernels) if trains else _forward_plan(recipe, config, layout)
        plan = plan.without_last(config.lookahead_layers) if generation else _require_lookahead_at_end(plan, config)
    problems.raise_any()

    precision = Precision()
    if kernels.chip is not None and not kernels.verifies:
        dtypes = {role: getattr(ms, getattr(config, key)) for role, key in _DTYPE_KEYS.items()}
        precision = Precision(**dtypes, has_float32_residual=getattr(config, "fp32_residual_connection", False))
    setup = Setup(mesh, kernels, precision, rows, config.initializer_range, generation=generation)
    network = _network(choice.model_class, config, recipe.task, setup, plan)
    problems.add(*network_problems(network), *schedule_problems(network, layout))
    problems.raise_any()
    adapt(network, recipe, choice, setup, trains)
    if trains:
        mark_param_groups(network, recipe, setup)
    _mark_stages(network, layout)
    mark_offloaded(network, recipe, kernels)
    _mark_recomputed(network)
    if trains and kernels.chip is not None and not layout.partitioned:
        _reread_frozen_matrices(network, layout)
    # The compiler would hold a gathered frozen weight through the whole step, so its sharding of one saves nothing.
    for weight in network.untrainable_params():
        weight.parallel_optimizer = False
    return network


def unsplit_meta_model(model_class: type[Model], config: ModelConfig, task: Component | None) -> Network:
    """Return the network on one imaginary device, for its weights' names and shapes."""
    setup = Setup(Mesh(Layout(1, 1, 1), connect=False), KernelChoice(), Precision(), RowShape(1))
    return _network(model_class, config, task, setup, PipelinePlan.of(config.layer_count, 1, 0, Recompute()))


def has_own_loss(model_class: type[Model]) -> bool:
    return not issubclass(model_class, LanguageModel) or model_class.construct is not nn.Cell.construct


def _training_plan(recipe: Recipe, config: ModelConfig, layout: Layout, kernels: KernelChoice) -> PipelinePlan:
    if layout.pp > 1 and (config.pp_interleave_num or layout.pp_chunks) != layout.pp_chunks:
        raise InputError(f"{SETTINGS_KEY}.pp_interleave_num: write it there in the recipe, as it decides the layout.")
    # Recomputing saves memory only inside a lazily inlined subgraph, which the CPU backend cannot run.
    recompute = Recompute() if kernels.chip is None else recipe.recompute_config
    layers = config.layer_count
    return PipelinePlan.of(layers, layout.pp, config.offset, recompute, layout.pp_chunks, layout.pp_schedule)


def _forward_plan(recipe: Recipe, config: ModelConfig, layout: Layout) -> PipelinePlan:
    """A job that does not train is never interleaved, but its `offset` is written for the chunks of training."""
    written = as_written(recipe, None) if config.offset and layout.pp > 1 else layout
    layers, chunks, schedule = config.layer_count, written.pp_chunks, written.pp_schedule
    return PipelinePlan.of(layers, layout.pp, config.offset, Recompute(), chunks, schedule).without_interleaving()


def _require_lookahead_at_end(plan: PipelinePlan, config: ModelConfig) -> PipelinePlan:
    if plan.chunks[-1].layers < config.lookahead_layers:
        raise InputError(
            f"{SETTINGS_KEY}.offset: the {config.lookahead_layers} layers of multi-token prediction count as layers, "
            f"and must all be beside the head, but that part of the pipeline has only {plan.chunks[-1].layers}."
        )
    return plan


def _network(
    model_class: type[Model], config: ModelConfig, asked: Component | None, setup: Setup, plan: PipelinePlan
) -> Network:
    task, backbone = choose_task(asked, model_class), model_class(config, setup)
    if has_own_loss(model_class):
        return Network(backbone, task, plan, config.ignore_tensors)
    return TaskNetwork(backbone, task, setup, plan, config.ignore_tensors)  # type: ignore[arg-type]


def _mark_stages(network: Network, layout: Layout) -> None:
    """Tell MindSpore's compiler the pipeline plan."""
    if layout.pp == 1:
        return
    for cell, place in (*network.places(), *zip(network.beside_layers(), network.plan.layers())):
        cell.pipeline_stage = place.stage
        # Elsewhere the compiler starts a new chunk where data goes back to an earlier stage. A V turns within one.
        if layout.pp_schedule == ZERO_BUBBLE_V:
            cell.pipeline_segment = place.chunk


def _mark_recomputed(network: Network) -> None:
    for cell, place in network.places():
        if place.is_recomputed:
            cell.recompute()
        for _, inner in cell.cells_and_names() if place.is_selective else ():
            if stated(inner, "cheap_to_recompute") and not is_offloaded(inner):
                inner.recompute(output_recompute=True)


def _reread_frozen_matrices(network: Network, layout: Layout) -> None:
    """A subgraph hands its backward pass a copy of each weight, unless the cell that reads it is recomputed.

    A frozen projection's gradient does not need its product, so that is not really computed again. A partitioned graph
    reads its weights outside of these cells.
    """
    if layout.micro_batches == 1 and not any(place.is_recomputed for _, place in network.places()):
        return
    kept = (inner for cell, place in network.places() if not place.is_recomputed for _, inner in cell.cells_and_names())
    for projection in (cell for cell in kept if isinstance(cell, Linear | ColumnLinears)):
        if not any(weight.requires_grad for weight in projection.get_parameters(expand=False)):
            projection.recompute()


def _token_problems(layout: Layout, rows: RowShape) -> list[str]:
    parts = layout.cp * (layout.mp if layout.sequence_parallel else 1)
    if rows.seq_length % parts == 0:
        return []
    key = "use_seq_parallel" if layout.sequence_parallel else "context_parallel"
    return [f"parallel_config.{key}: seq_length {rows.seq_length} cannot be split into {parts} equal parts."]


def _dtype_problems(config: ModelConfig, kernels: KernelChoice) -> list[str]:
    return [
        f"{SETTINGS_KEY}.{key}: first-generation 910 cards have no bfloat16. Use float16, with a dynamic loss scale."
        for key in _DTYPE_KEYS.values()
        if kernels.first_generation and getattr(config, key) == "bfloat16"
    ]
