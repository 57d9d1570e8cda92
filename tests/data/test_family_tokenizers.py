"""Each family's tokenizer gives the ids of the library that its vocabulary was made for, before and after saving."""

import base64
import json
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from helpers import ROOT

from mindtrain.config.schema import Component
from mindtrain.config.sections import Dataset
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.source import DataSource
from mindtrain.data.templates.alpaca import AlpacaTemplate
from mindtrain.data.templates.plain import PlainTemplate
from mindtrain.data.templates.renderer import Renderer
from mindtrain.data.tokenizers.classes import ByteTokenizer, tokenizer_from
from mindtrain.errors import InputError

CORPUS = ROOT / "configs/data/corpus.txt"
RANKS_FILE = str(ROOT / "configs/mllama/pictures/tokenizer.model")
RANKS = {
    base64.b64decode(token): int(rank) for token, rank in map(str.split, Path(RANKS_FILE).read_text().splitlines())
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEXTS = ["What is this? It's a yellow triangle,\n\n 1012131", "  Über  图片 🙂\r\n\tcafé ", CORPUS.read_text()[:600]]
TEMPLATE = "{{ messages[0].content }}!"


def load(type, folder="", **keys):
    source = DataSource("data", Dataset(data_loader=Component(type="MindDataset")), 0, pretrained_model_dir=folder)
    return tokenizer_from({"type": type} | keys, "data.tokenizer", source).load()


def assert_encodes(tokenizer, reference, texts=TEXTS):
    tokenizer.save_pretrained("saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained("saved")):
        assert [each(text).input_ids for text in texts] == list(map(reference, texts))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A SentencePiece model with Llama 2's settings, and a byte-level BPE vocabulary."""
    folder = tmp_path_factory.mktemp("vocabularies")
    settings = dict(normalization_rule_name="identity", remove_extra_whitespaces=False, byte_fallback=True)
    for name, own in (("tokenizer", settings | {"model_type": "bpe"}), ("usual", {"model_type": "bpe"})):
        sentencepiece.SentencePieceTrainer.train(
            input=CORPUS, model_prefix=folder / name, vocab_size=700, minloglevel=2, num_threads=1, **own
        )
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([CORPUS.read_text(), "1012131 " * 50], vocab_size=400, show_progress=False)
    trained.save_model(str(folder))
    return folder


@pytest.mark.parametrize("name", ["tokenizer.model", "usual.model"])
def test_llama_2_matches_sentencepiece(files, name):
    theirs = sentencepiece.SentencePieceProcessor(str(files / name))
    ours = load("LlamaTokenizer", vocab_file=str(files / name), add_eos_token=True, model_max_length=4096)
    assert_encodes(ours, lambda text: theirs.encode(text, add_bos=True, add_eos=True))
    assert (len(ours), ours.pad_token, ours.model_max_length) == (700, "<unk>", 4096)


@pytest.mark.parametrize("legacy", [True, False])
def test_legacy_decides_on_the_space_after_a_special_token(files, legacy):
    theirs = transformers.LlamaTokenizer(str(files / "tokenizer.model"), legacy=legacy)
    ours = load("LlamaTokenizerFast", str(files), legacy=legacy)
    assert_encodes(ours, theirs.encode, ["the end</s>the start"])
    assert ours.decode(ours.encode(TEXTS[0]), skip_special_tokens=True) == TEXTS[0]


def test_a_folders_own_class_keeps_the_recipes_changes_when_saved(files):
    transformers.LlamaTokenizerFast(str(files / "tokenizer.model"), legacy=True, add_prefix_space=True).save_pretrained(
        "model"
    )
    ours = load("LlamaTokenizer", "model", add_bos_token=False, legacy=True, chat_template=TEMPLATE)
    assert_encodes(ours, sentencepiece.SentencePieceProcessor(str(files / "tokenizer.model")).encode)
    assert transformers.AutoTokenizer.from_pretrained("saved").chat_template == TEMPLATE
    with pytest.raises(InputError, match="tokenizer.legacy: .* model has a finished tokenizer"):
        load("LlamaTokenizer", "model", legacy=False)


def test_deepseeks_keys_read_a_tokenizer_json():
    begin, end = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
    theirs = ByteTokenizer().load().backend_tokenizer
    theirs.add_special_tokens([begin, end])
    theirs.save("tokenizer.json")
    keys = dict(bos_token=begin, eos_token=end, pad_token=end, unk_token="<unk>", vocab_file="absent.model")
    ours = load("LlamaTokenizerFast", tokenizer_file="tokenizer.json", **keys)
    assert_encodes(ours, lambda text: [260, *theirs.encode(text).ids])
    assert (len(ours), ours.eos_token_id, ours.unk_token) == (262, 261, None)


@pytest.mark.parametrize(
    ("keys", "start", "places"),
    [
        ({}, [0], {"<|eot_id|>": 9, "<|reserved_special_token_4|>": 8, "<|reserved_special_token_250|>": 255}),
        ({"version": 3.1, "add_bos_token": False}, [], {"<|eom_id|>": 8, "<|reserved_special_token_247|>": 255}),
        ({"type": "MllamaTokenizer", "add_eos_token": False}, [0], {"<|python_tag|>": 10, "<|image|>": 256}),
        ({"type": "ChatGLM4Tokenizer", "pad_token": "<pad>"}, [2, 4], {"<|user|>": 7, "<|end_of_video|>": 13}),
    ],
)
def test_a_file_of_ranks_matches_tiktoken(keys, start, places):
    special = {token: len(RANKS) + place for token, place in places.items()}
    theirs = tiktoken.Encoding("tiny", pat_str=WORDS, mergeable_ranks=RANKS, special_tokens=special)
    ours = load(**{"type": "Llama3Tokenizer"} | keys, vocab_file=RANKS_FILE)
    start = [len(RANKS) + place for place in start]
    assert_encodes(ours, lambda text: start + theirs.encode(text, allowed_special="all"), [*TEXTS, " a".join(places)])
    assert len(ours) == max(special.values()) + 1


@pytest.mark.parametrize("template", [PlainTemplate, AlpacaTemplate])
def test_templates_start_with_both_of_glms_tokens(template):
    tokenizer = load("ChatGLM4Tokenizer", vocab_file=RANKS_FILE)
    (made := template(tokenizer, "key")).remember()
    turns = [Turn("user", "Red?"), Turn("assistant", "Yes.")]
    text = tokenizer.decode(Renderer(made, "refuse", None).render(Conversation(turns)).ids)
    assert text.startswith("[gMASK]<sop>")
    assert tokenizer.apply_chat_template([turn.as_message() for turn in turns], tokenize=False).startswith(text[:16])


@pytest.mark.parametrize("kind", ["AutoTokenizer", "ChatGLM4Tokenizer"])
def test_glms_first_folders_load_without_their_code(kind):
    Path("model").mkdir()
    Path("model/tokenizer.model").symlink_to(RANKS_FILE)
    Path("model/own.py").write_text("raise SystemExit")
    settings = {"tokenizer_class": "ChatGLM4Tokenizer", "auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}
    settings |= {"chat_template": TEMPLATE, "added_tokens_decoder": {len(RANKS): {"content": "<|endoftext|>"}}}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    ours = load(kind, "model", eos_token="<|user|>")
    assert_encodes(ours, load("ChatGLM4Tokenizer", vocab_file=RANKS_FILE).encode)
    assert (ours.chat_template, ours.eos_token, ours.pad_token) == (TEMPLATE, "<|user|>", "<|endoftext|>")


def test_qwen2_matches_transformers_python_class(files):
    paths = {"vocab_file": str(files / "vocab.json"), "merges_file": str(files / "merges.txt")}
    theirs = transformers.Qwen2Tokenizer(**paths, additional_special_tokens=["<|im_start|>", "<|im_end|>"])
    texts = [*TEXTS, "cafe\u0301", "<|im_start|>user\n<tool_call><|im_end|>"]
    ours = load("Qwen2Tokenizer", **paths, version=2, eos_token="<|im_end|>", unk_token="None", bos_token=None)
    assert_encodes(ours, theirs.encode, texts)
    assert (ours.eos_token_id, ours.pad_token_id) == (402, 400)
    # The released vocabulary has 151,643 tokens, and Qwen2.5's <tool_call> is 151,657.
    later = load("Qwen2TokenizerFast", str(files))
    assert (later.encode("<tool_call><|im_end|>"), len(later)) == ([414, 402], 422)
    assert later.decode([414, 402], skip_special_tokens=True) == "<tool_call>"
    theirs.save_pretrained("listed")
    assert_encodes(load("Qwen2Tokenizer", vocab_file="listed/vocab.json"), theirs.encode, texts)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("LlamaTokenizer", {}, "vocab_file: name the tokenizer's tokenizer.model, or a pretrained_model_dir"),
        ("LlamaTokenizer", {"vocab_file": RANKS_FILE}, "not a SentencePiece model .* read by Llama3Tokenizer"),
        ("LlamaTokenizer", {"tokenizer_file": RANKS_FILE}, "tokenizer_file: .* is not a tokenizer.json"),
        ("LlamaTokenizer", {"sp_model_kwargs": {"enable_sampling": True}}, "sp_model_kwargs: .* not supported"),
        ("Llama3Tokenizer", {"vocab_file": str(CORPUS)}, "corpus.txt, line 1: a tiktoken file has"),
        ("Llama3Tokenizer", {"vocab_file": RANKS_FILE, "pad_token": "<|pad|>"}, "pad_token: .* not in the vocabulary"),
        ("Qwen2Tokenizer", {"vocab_file": RANKS_FILE}, "merges_file: there is no file"),
        ("Qwen2Tokenizer", {"vocab_file": RANKS_FILE, "merges_file": RANKS_FILE}, "are not a BPE vocabulary"),
        ("Qwen2Tokenizer", {"split_special_tokens": True}, "split_special_tokens: should be False"),
        ("ChatGLM4Tokenizer", {"add_bos_token": False}, "add_bos_token: every text starts with"),
    ],
)
def test_a_wrong_key_or_file_is_named(kind, keys, message):
    with pytest.raises(InputError, match=message):
        load(kind, **keys)
