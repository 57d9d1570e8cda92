"""Each loader that tokenises uses the cache, and never gets rows that another tokenizer or setting made."""

from pathlib import Path

import pytest
from chat_helpers import BRACKETS, assistant, chat_dataset, user
from helpers import ready_job, write_records

from mindtrain.config.conversations import ConversationKeys
from mindtrain.config.sections import Dataset
from mindtrain.data import CausalLanguageModelDataset
from mindtrain.data.corpus import text_loader
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError

REUSED = "using the rows that were prepared before"
LOADER = "train_dataset.data_loader"
BYTES = ByteTokenizer().load()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level("INFO", "mindtrain")


def test_chats_are_tokenised_again_only_for_another_template_or_setting(caplog):
    def first_row(*arguments, **options):
        caplog.clear()
        dataset = chat_dataset([{"messages": [user("A tree?"), assistant("Elm.")]}], *arguments, **options)
        return dataset.show(0), REUSED in caplog.text

    row, was_reused = first_row()
    assert not was_reused and first_row() == (row, True)
    thinking_off = {"conversations.chat_template_kwargs": {"enable_thinking": False}}
    for other, was_reused in (first_row(BRACKETS), first_row(template="alpaca"), first_row(keys=thinking_off)):
        assert other != row and not was_reused


def corpus(of_source=None, **keys):
    loader = {"type": "TextCorpusDataLoader", "data_files": "text.txt", "tokenizer": {"type": "ByteTokenizer"}}
    source = DataSource("train_dataset", Dataset(data_loader=loader | keys), 260, 3, **of_source or {})
    dataset = CausalLanguageModelDataset(source)
    dataset.load()
    return dataset


def test_running_text_is_tokenised_once_for_each_way_of_reading_it(caplog):
    def start(document):
        caplog.clear()
        dataset = corpus(document=document)
        assert "documents make 2 rows" in caplog.text
        return BYTES.decode(dataset.sample(1).input_ids), REUSED in caplog.text

    Path("text.txt").write_text("ab\ncdefg\n")
    assert [start("line"), start("line"), start("file")] == [("def", False), ("def", True), ("def", False)]
    assert "<|end|>" in corpus(document="line").show(0) and "<|end|>" not in corpus(document="file").show(0)
    Path("text.txt").write_text("ab\nCDEFG\n")
    assert start("line") == ("DEF", False)


def test_running_text_may_spell_a_special_token():
    Path("text.txt").write_text("a<|end|>bcd")
    as_text = {"conversations": ConversationKeys(special_tokens_in_text="text")}
    assert corpus().sample(0).input_ids[1] == BYTES.eos_token_id
    assert BYTES.convert_ids_to_tokens(corpus(as_text).sample(0).input_ids) == ["a", "<", "|"]


def test_check_tokenises_only_the_start_of_a_large_corpus(monkeypatch):
    monkeypatch.setattr(text_loader, "_CHARACTERS_SAMPLED", 700)
    Path("text.txt").write_text("abcdefg\n" * 1000)
    sample = corpus({"sample_size": 10}, document="line")
    assert (len(sample), sample.source.summary.share_read) == (200, 0.1)
    assert len(corpus(document="line")) == 2000


def pairs_in(name, **keys):
    overrides = {f"{LOADER}.{key}": value for key, value in keys.items()}
    overrides |= {f"{LOADER}.dataset_dir": name, "train_dataset.drop_remainder": False, "do_eval": False}
    return ready_job("bloom/tiny", overrides).datasets["train_dataset"]


def test_pairs_of_text_that_no_handler_words_are_tokenised_once(caplog):
    name = write_records("pairs.jsonl", [{"prompt": "A tree?", "chosen": "Elm.", "rejected": "Tin."}])
    first = pairs_in(name)
    assert REUSED not in caplog.text
    assert pairs_in(name).fingerprint() == first.fingerprint() and REUSED in caplog.text


def test_pairs_of_text_under_minddataset_take_the_keys_that_a_refusal_names():
    Path("pairs.csv").write_bytes("问题,好,坏\r\n一棵树？,榆树。,锡。\r\n".encode("gbk"))
    with pytest.raises(InputError, match=f"{LOADER}.encoding"):
        pairs_in("pairs.csv")
    shown = pairs_in("pairs.csv", encoding="gbk", columns={"prompt": "问题", "chosen": "好", "rejected": "坏"}).show(0)
    assert "一棵树？" in shown and "[[榆树。]]" in shown
