"""Building a chosen model for one rank: its precision, its pipeline stages and what it recomputes."""

import mindspore as ms

from mindtrain.config.sections import Recipe
from mindtrain.errors import Problems
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.setup import Generation, Precision, Setup
from mindtrain.models.base import SETTINGS_KEY, Model, ModelConfig
from mindtrain.models.selection import ModelChoice
from mindtrain.parallel.layout import Layout, layers_per_stage
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.recompute import apply_recompute
from mindtrain.parallel.stages import assign_buckets, assign_stages, keep_frozen_weights_whole
from mindtrain.rows import RowShape

_DTYPE_KEYS = {
    "compute": "compute_dtype",
    "norm": "layernorm_compute_dtype",
    "softmax": "softmax_compute_dtype",
    "rotary": "rotary_dtype",
    "router": "router_dense_type",
    "embedding": "embedding_init_type",
}


def build_model(
    recipe: Recipe,
    choice: ModelChoice,
    mesh: Mesh,
    kernels: KernelChoice,
    rows: RowShape,
    generation: Generation | None = None,
) -> Model:
    """Return the model with lazy zeros for weights, which costs no memory at any size."""
    config, layout = choice.config, mesh.layout
    problems = Problems()
    problems.add(*config.problems(layout, rows), *_token_problems(layout, rows), *_dtype_problems(config, kernels))
    with problems.collect():
        counts = layers_per_stage(config.num_hidden_layers, layout.pp, config.offset)
    problems.raise_any()

    precision = Precision()
    if kernels.chip is not None and not kernels.verifies:
        precision = Precision(**{role: getattr(ms, getattr(config, key)) for role, key in _DTYPE_KEYS.items()})
    setup = Setup(mesh, kernels, precision, rows, config.initializer_range, generation=generation)
    model = _named(choice.model_class(config, setup))
    model.ignored_tensors = tuple(config.ignore_tensors)
    first, layers, last = model.sections()
    assign_stages(first, layers, last, counts)
    assign_stages([], model.beside_layers(), [], counts)
    assign_buckets(model, recipe.parallel_config.gradient_aggregation_group)
    keep_frozen_weights_whole(model)
    # Recomputing saves memory only inside a lazily inlined subgraph, which the CPU backend cannot run.
    if kernels.chip is not None:
        apply_recompute(first, layers, counts, recipe.recompute_config)
    return model


def unsplit_meta_model(model_class: type[Model], config: ModelConfig) -> Model:
    """Return the model on one imaginary device, for its weights' names and shapes."""
    return _named(
        model_class(config, Setup(Mesh(Layout(1, 1, 1), connect=False), KernelChoice(), Precision(), RowShape(1)))
    )


def _named(model: Model) -> Model:
    for name, weight in model.parameters_and_names():
        weight.name = name
    return model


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
