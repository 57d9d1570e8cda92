"""Adding a recipe's `new_tokens` to a tokenizer."""

from collections.abc import Iterable, Mapping
from typing import Any

from mindtrain.errors import InputError


def add_new_tokens(tokenizer: Any, tokens: Iterable[str]) -> dict[str, int]:
    """Return each token's id. They are ordinary tokens, so that texts may hold them and answers show them."""
    from tokenizers import AddedToken

    tokens, known = list(dict.fromkeys(tokens)), tokenizer.get_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
    return dict(zip(tokens, tokenizer.convert_tokens_to_ids(tokens)))


class WithNewTokens:
    """Loads another's tokenizer, and adds the tokens."""

    def __init__(self, maker: Any, ids: Mapping[str, int], key: str) -> None:
        self.maker, self.ids, self.key = maker, ids, key

    def load(self) -> Any:
        tokenizer = self.maker.load()
        if add_new_tokens(tokenizer, self.ids) != self.ids:
            raise InputError(f"new_tokens: {self.key} gives them other ids than the recipe's first tokenizer does.")
        return tokenizer
