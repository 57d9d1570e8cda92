"""A model that turns tokens into hidden states, which are [tokens, hidden] with the rows laid end to end."""

from typing import ClassVar

from mindspore import Tensor, nn

from mindtrain.layers.head import LanguageModelHead
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure, Model

LM_LOSS = Figure("lm_loss", 1.0)

Side = tuple[Tensor, ...]
"""Each rank's share of a model's side figures, such as a balance loss, as tensors of [ranks in a stage, figures]."""


Rows = dict[str, Tensor]
"""The columns of a micro-batch that a block may read, by name.

Every block, dense or sparse, is called as `block(hidden, rows, *side)`, and returns `(hidden, *side)`. One that has a
second input, such as the images that it attends to, takes that before `side`. Whatever may cross from one pipeline
stage to the next must be a bare tensor.
"""


def rows_of(positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor) -> Rows:
    # A named tuple would be built on the host, where the compiler cannot see into it.
    return {"positions": positions, "lengths": lengths, "row_weights": row_weights, "seeds": seeds}


class LanguageModel(Model):
    """A subclass has an `embedding`, `layers`, a final `norm` and a `head`. The recipe's task adds the loss."""

    figures: tuple[Figure, ...] = (LM_LOSS,)
    """The first is the language-model loss, where the task has one. A subclass adds its side figures after it."""
    extra_columns: ClassVar[tuple[str, ...]] = ()
    """The columns of a batch that `decode` takes after its usual arguments."""

    def make_head(self, setup: Setup, vocab_size: int, hidden_size: int, tied: bool) -> LanguageModelHead:
        return LanguageModelHead(setup, vocab_size, hidden_size, self.embedding.weight if tied else None)

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Side]:
        """Return the final hidden states, and the side figures."""
        raise NotImplementedError

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        return [self.embedding], list(self.layers), [self.norm, self.head]
