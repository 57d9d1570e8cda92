"""What one row costs each part of a model that is not split: its arithmetic, and the tensors that ranks would swap."""

from dataclasses import dataclass

from mindspore import nn

from mindtrain.layers.attention import SelfAttention
from mindtrain.layers.base import flops_of, stated, stated_within
from mindtrain.tasks.counting import score_flops
from mindtrain.training.job import Job

_CAUSAL_SHARE = 3.5 / 6
"""Of attention's counted FLOPs. A causal kernel skips half, and its backward pass costs 2.5 forward ones, not 2."""


@dataclass(frozen=True)
class Work:
    matmul_flops: float
    attention_flops: float
    """Both are for the forward and the backward pass together."""
    hidden_bytes: float
    """The size of the hidden states that it takes or gives."""
    tensor_collectives: int
    """How many AllGathers and ReduceScatters of those states tensor parallelism adds to each pass."""
    head_bytes: float
    """The size of attention's queries, keys, values and results, which context parallelism swaps."""
    routed_bytes: float
    """The size of the tokens that it hands to experts."""
    is_block: bool


def work_of(job: Job) -> list[list[Work]]:
    """Return the work of each cell in each of the model's sections. `job` has one row on one device."""
    first, layers, last = job.meta_model.sections()
    text_bytes = _input_bytes(layers[0])

    def of(cell: nn.Cell, is_layer: bool) -> Work:
        tokens, flops = job.rows.seq_length * job.rows.sequences, flops_of(cell)
        is_block = is_layer or stated(cell, "is_encoder_block")
        hidden = _input_bytes(cell) if is_block else text_bytes
        attentions = [inner for _, inner in cell.cells_and_names() if isinstance(inner, SelfAttention)]
        scores = tokens * score_flops(cell)
        widths = sum(attention.out.inputs + attention.kv_heads.own * attention.head_dim for attention in attentions)
        return Work(
            flops.per_token * tokens + flops.per_row - scores,
            scores * _CAUSAL_SHARE,
            hidden,
            # Attention and the MLP each gather their input and reduce their result. A table or a head does only one.
            4 if is_block else 1,
            2 * hidden * widths / attentions[0].out.outputs if attentions else 4 * hidden * is_block,
            hidden * sum(stated_within(cell, "experts_a_token")),
            is_block,
        )

    return [[of(cell, cells is layers) for cell in cells] for cells in (first, layers, last)]


def _input_bytes(cell: nn.Cell) -> int:
    return next(filter(None, stated_within(cell, "input_bytes")), 0)
