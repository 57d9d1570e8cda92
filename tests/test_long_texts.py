"""Only the start of a very long record is tokenised, and its row is what the whole record gives."""

import numpy as np
import pytest
import tokenizers
import transformers
from helpers import ready_job, small_recipe

from mindtrain.data import long_texts
from mindtrain.data.long_texts import enough_of_turns
from mindtrain.data.pairs.records import encode_answer, pair_from_text
from mindtrain.data.templates import AlpacaTemplate, ChatTemplate

LENGTH = 96
TEXT = " ".join(f"word{number % 37} and{'.' * (number % 3)}" for number in range(3000))
# Like Qwen3's, it drops the reasoning of earlier answers. Like Mistral's, it insists that the roles alternate.
TEMPLATE = (
    "{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{{ m.role }}: {{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], 330, show_progress=False, special_tokens=["<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


@pytest.fixture(autouse=True)
def _texts_are_long_sooner(monkeypatch):
    monkeypatch.setattr(long_texts, "SHORT_CHARACTERS", 100)
    monkeypatch.setattr(long_texts, "SPARE_TOKENS", 8)


@pytest.mark.parametrize("template", [AlpacaTemplate, ChatTemplate])
@pytest.mark.parametrize(
    "contents",
    [
        ["Hi", TEXT],
        [TEXT, "Yes"],
        ["Hi", "Hello", TEXT, "Yes"],
        ["Hi", f"<think>{TEXT}</think>Hello", "And?", f"So {TEXT}"],
        ["word1 and", "word2 and."] * 100,
    ],
    ids=["answer", "prompt", "later prompt", "reasoning", "many turns"],
)
def test_a_shortened_conversation_gives_the_same_row_and_is_still_cut(tokenizer, template, contents):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]
    shortened, encode = enough_of_turns(turns, tokenizer, LENGTH), template(tokenizer, "handler").encode
    assert len(str(shortened)) < len(str(turns)) / 4
    (ids, learnt), (all_ids, all_learnt) = encode(shortened), encode(turns)
    np.testing.assert_array_equal(ids[: LENGTH + 1], all_ids[: LENGTH + 1])
    np.testing.assert_array_equal(learnt[: LENGTH + 1], all_learnt[: LENGTH + 1])
    assert learnt[LENGTH + 1 :].any()


def test_a_long_pair_is_the_start_of_its_whole_texts(tokenizer):
    sizes = []

    def measuring(text, **options):
        sizes.append(len(text))
        return tokenizer(text, **options)

    pair = pair_from_text({"prompt": "Hi", "chosen": TEXT, "rejected": f"No {TEXT}"}, measuring, 200, 0)
    assert pair.input_ids.tolist() == [encode_answer(tokenizer, "Hi", text)[:200] for text in (TEXT, f"No {TEXT}")]
    assert pair.was_cut and pair.compared.any() and max(sizes) < len(TEXT) / 10


def test_the_instruction_handler_tokenises_only_the_start_and_counts_the_cut(monkeypatch, caplog):
    given, encode = [], ChatTemplate.encode
    monkeypatch.setattr(ChatTemplate, "encode", lambda self, turns: given.append(turns) or encode(self, turns))
    handler = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
    job = ready_job(small_recipe(".", [{"instruction": "Hi", "output": TEXT}], handlers=[handler]))
    assert f"[[{TEXT[:12]}" in job.datasets["train_dataset"].show(0)
    assert len(str(given)) < len(TEXT) / 10 and "cut the answers of 1 of 1 records" in caplog.text
