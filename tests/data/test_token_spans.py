"""Spans found from the sizes of tokens are those that the tokenizer's own offsets give."""

import functools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mindtrain.data.templates.token_spans import SpanEncoder

# Among them are a letter that NFC joins to its accent, and a token that swallows the spaces after it.
WORDS = ["the", " ", "\n", "a", "熊猫", "猫", "🙂", "e\u0301", "é", "<终>", "<strips>"]


@functools.cache
def backend_of(habit):
    trained = tokenizers.ByteLevelBPETokenizer(
        add_prefix_space=habit == "prefix", unicode_normalizer={"nfc": "nfc", "nfkc": "nfkc"}.get(habit)
    )
    trained.train_from_iterator(["the 熊猫 a 🙂 the\n\n"] * 5, 266, show_progress=False)
    trained.add_special_tokens(["<终>", tokenizers.AddedToken("<strips>", rstrip=True)])
    return tokenizers.Tokenizer.from_str(trained.to_str())


@pytest.mark.parametrize("habit", ["plain", "nfc", "nfkc", "prefix"])
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.sampled_from(WORDS), max_size=4).map("".join), min_size=2, max_size=2), st.sampled_from(WORDS)
)
def test_a_token_is_in_a_span_if_any_of_it_is(habit, around, inside):
    backend, text = backend_of(habit), inside.join(around)
    first, stop = len(around[0]), len(around[0] + inside)
    encoding = backend.encode(text, add_special_tokens=False)
    expected = [index for index, (begin, end) in enumerate(encoding.offsets) if end > first and begin < stop]
    ((ids, (span,)),) = SpanEncoder(backend).encode([text], [[(first, stop)]])
    assert (ids, list(range(*span))) == (encoding.ids, expected)
