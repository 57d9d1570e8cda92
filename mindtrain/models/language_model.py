"""A stack of layers under a next-token head. Hidden states are [tokens, hidden], with rows laid end to end."""

from mindspore import Tensor, nn, ops

from mindtrain.layers.head import LanguageModelHead
from mindtrain.layers.setup import Setup
from mindtrain.models.base import Figure, Model


class LanguageModel(Model):
    """A subclass has an `embedding`, `layers`, a final `norm` and a `head`."""

    figures: tuple[Figure, ...] = (Figure("lm_loss", 1.0),)

    def make_head(self, setup: Setup, vocab_size: int, hidden_size: int, tied: bool) -> nn.Cell:
        tied_to = self.embedding.weight if tied else None
        return LanguageModelHead(setup, vocab_size, hidden_size, tied_to, len(self.figures) - 1)

    def decode(
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the final hidden states, and the figures other than the language-model loss."""
        raise NotImplementedError

    def construct(
        self,
        input_ids: Tensor,
        labels: Tensor,
        positions: Tensor,
        lengths: Tensor,
        target_weights: Tensor,
        row_weights: Tensor,
        seeds: Tensor,
    ) -> Tensor:
        hidden, figures = self.decode(input_ids, positions, lengths, row_weights, seeds)
        return self.head(hidden, labels, target_weights, *figures)

    def predict(  # type: ignore[override]
        self, input_ids: Tensor, positions: Tensor, lengths: Tensor, row_weights: Tensor, seeds: Tensor
    ) -> Tensor:
        hidden, figures = self.decode(input_ids, positions, lengths, row_weights, seeds)
        # A pipeline is cut before unused work is removed, so an ignored figure would be sent and never received.
        return ops.depend(self.head.at_ends(hidden, lengths), figures)

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        return [self.embedding], list(self.layers), [self.norm, self.head]
