"""`ScoredPairDataset`: pairs for a reward model, which scores each side at its last token."""

import logging
from typing import Any, ClassVar

from mindtrain import registry
from mindtrain.data.pairs.preference import PreferenceDataset
from mindtrain.data.source import PairUse

logger = logging.getLogger(__name__)

_ROWS_INSPECTED = 64


@registry.register("dataset")
class ScoredPairDataset(PreferenceDataset):
    use: ClassVar[PairUse] = "scored"

    def load(self) -> None:
        super().load()
        if (tokenizer := self.loader.tokenizer()) is not None:
            sides = (side for row in range(min(len(self), _ROWS_INSPECTED)) for side in self.sequences(row))
            pad_apart_from(tokenizer, {int(side.input_ids[-1]) for side in sides})


def pad_apart_from(tokenizer: Any, last_tokens: set[int]) -> None:
    """Give the tokenizer a pad token with which no text ends, or else none.

    transformers scores a text at its last token that is not the pad token. If that were the token which ends a turn,
    an export would be scored one token before the place where it was trained.
    """
    if tokenizer.pad_token_id not in (None, *last_tokens):
        return
    ends = {*last_tokens, tokenizer.eos_token_id}
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    free = [token for token in special if tokenizer.convert_tokens_to_ids(token) not in ends]
    meant = [token for token in free if any(word in token.lower() for word in ("pad", "reserved", "unk"))]
    tokenizer.pad_token = next(iter(meant or free), None)
    if tokenizer.pad_token is None:
        logger.warning("The tokenizer has no token to spare for padding, so an export will score one text at a time.")
    else:
        logger.info(f"The saved tokenizer pads with {tokenizer.pad_token}, since no text ends with that.")
