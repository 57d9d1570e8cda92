"""Only the start of a very long record is tokenised, and its row is what the whole record gives."""

import pytest
import tokenizers
import transformers
from helpers import ready_job, small_recipe

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data import long_texts
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.templates import renderer
from mindtrain.data.templates.choosing import template_named
from mindtrain.data.templates.renderer import Renderer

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
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), eos_token="<end>", chat_template=TEMPLATE
    )


@pytest.fixture(autouse=True)
def _texts_are_long_sooner(monkeypatch):
    monkeypatch.setattr(long_texts, "SHORT_CHARACTERS", 100)
    monkeypatch.setattr(renderer, "SHORT_CHARACTERS", 100)
    monkeypatch.setattr(long_texts, "SPARE_TOKENS", 8)


@pytest.mark.parametrize("template", ["alpaca", "chat"])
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
    turns = [
        Turn("assistant", text, is_taught=True) if number % 2 else Turn("user", text)
        for number, text in enumerate(contents)
    ]
    chosen = template_named(template, tokenizer, "handler", ConversationKeys())
    start, whole = (Renderer(chosen, "refuse", most).render(Conversation(turns)) for most in (LENGTH, None))
    assert LENGTH < len(start.ids) < len(whole.ids) / 2 and start.ids[: LENGTH + 1] == whole.ids[: LENGTH + 1]
    taught = [{place for span in each.taught for place in range(*span) if place <= LENGTH} for each in (start, whole)]
    assert taught[0] == taught[1] and start.taught[-1][1] > LENGTH + 1


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"instruction": "Hi", "output": TEXT}, {}),
        ({"prompt": "Hi", "chosen": TEXT, "rejected": f"No {TEXT}"}, {"model.arch.type": "LlamaRewardModel"}),
    ],
    ids=["sample", "pair"],
)
def test_only_the_start_of_a_record_is_tokenised_and_the_cut_is_counted(monkeypatch, caplog, record, keys):
    given, encode = [], Renderer._encode
    monkeypatch.setattr(
        Renderer, "_encode", lambda self, texts, *rest: given.extend(texts) or encode(self, texts, *rest)
    )
    handler = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
    dataset = ready_job(small_recipe(".", [record], keys, [handler])).datasets["train_dataset"]
    assert f"[[{TEXT[:10]}" in dataset.show(0)
    assert max(map(len, given)) < len(TEXT) / 10 and "cut 1 of 1 records short" in caplog.text
    assert dataset.source.summary.percentiles()["p50"] == pytest.approx(len(TEXT), rel=0.3)
