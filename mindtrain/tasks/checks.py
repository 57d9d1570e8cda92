"""Refusing a model or a task that breaks its contract, where a run would otherwise go silently wrong or fail late."""

from collections import Counter
from collections.abc import Iterator

from mindspore import nn

from mindtrain.config.parallelism import ZERO_BUBBLE_V
from mindtrain.errors import suggestion
from mindtrain.layers.base import stated_within
from mindtrain.layers.head import LanguageModelHead, ScoreHead
from mindtrain.models.base import Figure
from mindtrain.parallel.layout import Layout
from mindtrain.tasks.base import Task
from mindtrain.tasks.network import Network, TaskNetwork

_METRICS_OF_A_STEP = (
    "step", "epoch", "loss", "grad_norm", "lr", "loss_scale", "overflow", "tokens", "targets", "step_seconds",
    "tokens_per_second", "tflops_per_device", "mfu", "virtual",
)  # fmt: skip


def task_problems(task: Task) -> Iterator[str]:
    if not any(figure.weight for figure in getattr(task, "figures", ())):
        yield f"task.type: {type(task).__name__} must state `figures`, of which at least one has a weight."


def network_problems(network: Network) -> Iterator[str]:
    model = f"model.arch.type: {type(network.backbone).__name__}"
    layers, planned = len(network.sections()[1]), sum(network.plan.stage_sizes)
    placed = {id(weight) for cell, _ in network.places() for weight in cell.get_parameters()}
    if layers != planned:
        yield f"{model} has {layers} layers, but num_hidden_layers is {planned}."
    elif unplaced := [weight.name for weight in network.get_parameters() if id(weight) not in placed]:
        yield f"{model} holds {unplaced[0]} in no pipeline stage. List its cell in the model's `sections`."
    yield from _figure_problems(network)
    if isinstance(network, TaskNetwork):
        yield from _head_problems(network.task, network.backbone.head)
        if "labels" in network.backbone.extra_columns and not isinstance(network.backbone.head, LanguageModelHead):
            yield (
                f"task.type: {type(network.task).__name__} replaces the language model's head, which "
                f"{type(network.backbone).__name__} needs for a loss of its own. Set num_nextn_predict_layers to 0."
            )
        if hasattr(network.backbone, "evaluation_report"):
            yield f"{model} has an `evaluation_report`, which would never be called. Move it to a task."


def schedule_problems(network: Network, layout: Layout) -> Iterator[str]:
    """MindSpore's zero-bubble schedule miscomputes the gradients of some matmuls. Our own are written to suit it."""
    cells = network.cells_and_names() if layout.pp_schedule == ZERO_BUBBLE_V else ()
    foreign = (cell for _, cell in cells if not type(cell).__module__.startswith("mindtrain."))
    for cell in foreign:
        if any(weight.requires_grad and weight.ndim > 1 for weight in cell.get_parameters(expand=False)):
            yield (
                f"parallel.pipeline_config.pipeline_scheduler: {ZERO_BUBBLE_V} can get the gradients wrong for a layer "
                f"that holds matrices of its own, as {type(cell).__name__} does. Use 1f1b, or give it a `Linear`."
            )
            return


def _figure_problems(network: Network) -> Iterator[str]:
    names = Counter(figure.name for figure in network.figures)
    owners = f"{type(network.task).__name__} and {type(network.backbone).__name__}"
    weighted = [figure for figure in network.figures if figure.weight]
    for name, count in names.items():
        # A figure may be called "loss" if it is the whole loss.
        if count > 1 or (name in _METRICS_OF_A_STEP and not (name == "loss" and weighted == [Figure("loss", 1.0)])):
            yield f"task.type: among the figures of {owners}, '{name}' is the name of another metric too. Rename it."
    for wanted in stated_within(network.backbone, "state_figures"):
        for name in (name for name in wanted if name not in names):
            yield f"model.arch.type: '{name}' in a layer's state_figures is no figure. {suggestion(name, names)}"


def _head_problems(task: Task, head: nn.Cell) -> Iterator[str]:
    name = f"task.type: {type(task).__name__}"
    if isinstance(head, LanguageModelHead) and "labels" not in task.columns:
        yield f"{name} trains the language model's head, so its `columns` must have 'labels'."
    if task.reads_normalisers and type(head).per_token is not LanguageModelHead.per_token:
        yield f"{name} needs the logits' log-sum-exp, as z_loss does, but a {type(head).__name__} does not give it."
    if isinstance(head, LanguageModelHead | ScoreHead) and task.scores_texts != isinstance(head, ScoreHead):
        yield f"{name} has a {type(head).__name__}, so its `scores_texts` must be {not task.scores_texts}."
