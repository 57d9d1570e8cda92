"""A tokenizer's keys do what they say or are refused, and folders that transformers 5 saved load."""

import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
from helpers import ROOT

from mindtrain.config.schema import Component
from mindtrain.config.sections import Dataset
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.classes import ByteTokenizer, tokenizer_from
from mindtrain.data.tokenizers.folders import restate_in_place
from mindtrain.errors import InputError

TEMPLATE = "{% for message in messages %}\n[{{ message.content }}]{% endfor %}"
BLOOM_FILE = {"type": "BloomTokenizer", "vocab_file": "saved/tokenizer.json"}
PANGU = {"type": "PanguAlphaTokenizer", "vocab_file": str(ROOT / "configs/data/vocab.model")}


@pytest.fixture(autouse=True)
def saved(tmp_path):
    ByteTokenizer().load().save_pretrained(tmp_path / "saved")


def load(**keys):
    source = DataSource("data", Dataset(data_loader=Component(type="MindDataset")), 0, pretrained_model_dir="saved")
    return tokenizer_from(keys, "data.tokenizer", source).load()


@pytest.mark.parametrize(
    ("keys", "role"),
    [
        ({}, "eos_token"),
        ({"type": "MllamaTokenizer"}, "pad_token"),
        *(({"type": "BloomTokenizer"}, f"{role}_token") for role in ("eos", "bos", "unk", "pad")),
        *((BLOOM_FILE, f"{role}_token") for role in ("eos", "bos", "unk", "pad")),
        *((PANGU, f"{role}_token") for role in ("eos", "bos", "unk", "pad")),
    ],
)
def test_a_special_token_must_be_in_the_vocabulary(keys, role):
    right, typo, size = ("<mask>", "<maks>", 640) if keys is PANGU else ("<|user|>", "<|usr|>", 260)
    with pytest.raises(InputError, match=f"tokenizer.{role}: .*{re.escape(typo)}.* Did you mean '{re.escape(right)}'"):
        load(**keys, **{role: typo})
    tokenizer = load(**keys, **{role: right})
    assert (getattr(tokenizer, role), len(tokenizer)) == (right, size)


@pytest.mark.parametrize("keys", [{}, BLOOM_FILE])
@pytest.mark.parametrize("content", [TEMPLATE.replace("\n", "\r\n"), json.dumps({"chat_template": TEMPLATE})])
def test_a_chat_template_may_be_a_file(keys, content):
    Path("my template").write_bytes(content.encode("utf-8-sig"))
    assert load(**keys, chat_template="my template").chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("chat.jinja", "there is no file 'chat.jinja', and that is not a Jinja template either"),
        ("User: {prompt}\n" * 99, "there is no file 'User: "),
        ("notes.txt", "notes.txt does not hold one Jinja template"),
        ("saved/tokenizer.json", "saved/tokenizer.json does not hold one Jinja template"),
    ],
    ids=range(4),
)
def test_text_with_no_jinja_is_never_a_template(written, message):
    Path("notes.txt").write_text("qwen")
    with pytest.raises(InputError, match=f"tokenizer.chat_template: {message}"):
        load(chat_template=written)


@pytest.mark.parametrize("kind", ["TokenizersBackend", "Qwen2Tokenizer", "LlamaTokenizer"])
def test_a_tokenizer_that_transformers_5_saved_gives_its_files_ids_wherever_it_goes(kind):
    backend = tokenizers.Tokenizer.from_file("saved/tokenizer.json")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.save("saved/tokenizer.json")
    Path("saved/special_tokens_map.json").unlink()
    Path("saved/chat_template.jinja").write_text(TEMPLATE)
    settings = {
        "backend": "tokenizers",
        "tokenizer_class": kind,
        "is_local": True,
        "bos_token": "<|system|>",
        "eos_token": "<|end|>",
        "extra_special_tokens": ["<|user|>"],
        "image_token": "<|assistant|>",
    }
    Path("saved/tokenizer_config.json").write_text(json.dumps(settings))
    ours = load()
    assert json.loads(Path("saved/tokenizer_config.json").read_text()) == settings
    ours.save_pretrained("again")
    restate_in_place(Path("saved"))
    text = "潮 tide<|user|>"
    for tokenizer in (ours, *map(transformers.AutoTokenizer.from_pretrained, ("again", "saved"))):
        ids = backend.encode(text).ids
        assert dict(tokenizer(text)) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
        assert (len(tokenizer), tokenizer.eos_token, tokenizer.chat_template) == (260, "<|end|>", TEMPLATE)
        assert (tokenizer.additional_special_tokens, tokenizer.image_token) == (["<|user|>"], "<|assistant|>")
