"""Rows are prepared once, and never served for other data, settings or code."""

import contextlib
import errno
import gc
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet
import pytest
from cache_helpers import SPELL, Spelling, loaded, words_of, write_words

import mindtrain
from mindtrain import registry
from mindtrain.data import PackingHandler
from mindtrain.data.cache import cache_keys, row_cache
from mindtrain.data.preparing import built_from_files
from mindtrain.data.tables import Ragged, Table
from mindtrain.errors import InputError

WORDS = ["oak", "elm", "birch"]
ROWS = Path("cache/mindtrain/rows")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_words(WORDS, tmp_path / "words.jsonl")


def entries():
    return set(ROWS.glob("*.rows"))


@registry.register("handler")
class AddsASuffix:
    suffix = ""

    def __call__(self, records):
        return [{"word": records[index]["word"] + self.suffix} for index in range(len(records))]


@registry.register("handler")
class PacksSome(PackingHandler):
    count = 1

    def __call__(self, records):
        return super().__call__([records[index] for index in range(self.count)])


def test_a_second_start_parses_nothing_and_gives_the_same_account(monkeypatch, caplog):
    write_words(["oak", "", "elm", "birch", "ash"])
    handlers = SPELL, {"type": "skip", "n": 1}, {"type": "PackingHandler"}
    keys = {"loader": {"num_samples": 1}, "section": {"max_dropped_share": 0.2}, "seq_length": 8}
    first = loaded(*handlers, **keys)
    caplog.clear()
    monkeypatch.setattr("mindtrain.data.files.file_records.numbered_records", None)
    second = loaded(*handlers, **keys)
    assert words_of(second) == ["elmbirch"] and second.fingerprint() == first.fingerprint()
    assert second.source.summary == first.source.summary
    assert "dropped 1 of 5 records, because they are empty (the first is words.jsonl, line 2, record 2)" in caplog.text
    with pytest.raises(InputError, match="max_dropped_share"):
        loaded(*handlers, **keys | {"section": {}})


@pytest.mark.parametrize(
    ("handlers", "keys"),
    [
        ([{"type": "shuffle"}, SPELL | {"end": 1}], {}),
        ([{"type": "shuffle", "seed": 5}, SPELL], {}),
        (None, {"seed": 1}),
        (None, {"vocab_size": 300}),
        (None, {"ignore_token_id": -1}),
        (None, {"loader": {"num_samples": 2}}),
        (None, {"loader": {"encoding": "gbk"}}),
    ],
)
def test_other_settings_are_prepared_afresh(handlers, keys):
    usual = [{"type": "shuffle"}, SPELL]
    loaded(*usual)
    loaded(*handlers or usual, **keys)
    assert sorted(Spelling.seen) == sorted(WORDS)


def test_the_contents_count_and_not_the_times_or_an_unused_seed():
    loaded(SPELL)
    write_words(WORDS)
    loaded(SPELL, seed=7)
    assert not Spelling.seen
    before = os.stat("words.jsonl")
    write_words(["ash", "elm", "birch"])
    os.utime("words.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert words_of(loaded(SPELL)) == ["ash", "elm", "birch"]


def test_an_edit_of_our_code_or_another_library_version_is_prepared_afresh(monkeypatch):
    package = Path(mindtrain.__file__).parent
    shutil.copytree(package, "edited", ignore=shutil.ignore_patterns("__pycache__"))
    loaded(SPELL)
    for addition, seen in (("", []), ("# An edit.\n", WORDS)):
        with open("edited/data/pairs/records.py", "a") as file:
            file.write(addition)
        monkeypatch.setattr(cache_keys, "_CODE", cache_keys._digest_of_code(Path("edited")))
        loaded(SPELL)
        assert Spelling.seen == seen
    monkeypatch.setitem(cache_keys._versions(), "tokenizers", "0.0")
    loaded(SPELL)
    assert Spelling.seen == WORDS


def test_a_users_handler_always_runs_and_what_it_gives_is_the_key(monkeypatch):
    for suffix, is_new in (("", True), ("s", True), ("s", False)):
        monkeypatch.setattr(AddsASuffix, "suffix", suffix)
        assert words_of(loaded({"type": "AddsASuffix"}, SPELL)) == [word + suffix for word in WORDS]
        assert bool(Spelling.seen) == is_new


def test_a_users_subclass_does_not_inherit_a_key_but_what_precedes_it_is_cached(monkeypatch):
    assert words_of(loaded(SPELL, {"type": "PacksSome"})) == ["oak"]
    monkeypatch.setattr(PacksSome, "count", 2)
    assert words_of(loaded(SPELL, {"type": "PacksSome"})) == ["oakelm"] and not Spelling.seen


def test_what_the_library_reads_is_keyed_by_its_records():
    loader = {"path": "parquet", "data_files": "words.parquet", "cache_dir": "library"}
    for words, is_new in ((WORDS, True), (WORDS, False), (["oak", "elm", "beech"], True)):
        pyarrow.parquet.write_table(pyarrow.table({"word": words, "rank": [1.5, 2, 3]}), "words.parquet")
        assert words_of(loaded(SPELL, loader=loader)) == words and bool(Spelling.seen) == is_new


def test_any_loader_can_keep_a_table_that_it_builds_from_files():
    def tokens(token, settings):
        table = Table({"input_ids": Ragged.of([[token]])})
        return built_from_files([Path("words.jsonl")], settings, source, lambda: table)[0]["input_ids"].item()

    source = loaded(SPELL).source
    assert [tokens(1, "a"), tokens(2, "a"), tokens(3, "b")] == [1, 1, 3]
    write_words(["ash"])
    assert tokens(4, "a") == 4


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"k\0\0\0", b"f\0\0\0")]
)
def test_a_damaged_entry_is_rebuilt(damage):
    loaded(SPELL)
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert words_of(loaded(SPELL)) == Spelling.seen == WORDS
    assert words_of(loaded(SPELL)) == WORDS and not Spelling.seen


def test_nothing_is_kept_of_a_file_that_changed_meanwhile_or_of_an_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Spelling, "meanwhile", lambda: write_words(["oak", "!"]))
        loaded(SPELL)
    with pytest.raises(InputError, match="line 2, record 2: it shouts"):
        loaded(SPELL)
    assert not entries()


def test_entries_are_private():
    ROWS.mkdir(0o755, parents=True)
    loaded(SPELL)
    assert [path.stat().st_mode & 0o777 for path in (ROWS, *entries())] == [0o700, 0o600]


def test_a_full_or_unusable_cache_only_costs_time(monkeypatch, caplog):
    def half_written(table, summary):
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(row_cache, "_parts", half_written)
        assert words_of(loaded(SPELL)) == WORDS
    assert "No space left on device. XDG_CACHE_HOME" in caplog.text
    assert not entries() and not list(ROWS.glob("*.partial"))
    shutil.rmtree("cache")
    Path("cache").touch()
    assert words_of(loaded(SPELL)) == WORDS


def test_the_cache_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("MINDTRAIN_ROW_CACHE_GIB", "0")
    assert words_of(loaded(SPELL)) == WORDS and not ROWS.exists()
    monkeypatch.setenv("MINDTRAIN_ROW_CACHE_GIB", "lots")
    with pytest.raises(InputError, match="MINDTRAIN_ROW_CACHE_GIB: .* not 'lots'"):
        loaded(SPELL)


def entry_for(end, days_ago=0):
    before = entries()
    loaded(SPELL | {"end": end})
    gc.collect()
    (entry,) = entries() - before
    os.utime(entry, (time.time() - days_ago * 86400,) * 2)
    return entry


def test_the_least_recently_used_entry_goes_unless_a_run_has_it(monkeypatch):
    write_words(WORDS * 500)
    in_use, used_again, unused, recent = (entry_for(end, days_ago=9 - end) for end in range(4))
    running = loaded(SPELL | {"end": 0})
    os.utime(in_use, (0, 0))
    loaded(SPELL | {"end": 1})
    monkeypatch.setenv("MINDTRAIN_ROW_CACHE_GIB", str(4.5 * unused.stat().st_size / 2**30))
    gc.collect()
    newest = entry_for(4)
    assert entries() == {in_use, used_again, recent, newest} and words_of(running) == WORDS * 500


def test_an_entry_unused_for_thirty_days_goes():
    kept, _, newest = entry_for(0, days_ago=29), entry_for(1, days_ago=31), entry_for(2)
    assert entries() == {kept, newest}


RANK = """
import logging, sys
from cache_helpers import *
from mindtrain.data.cache import row_cache

def pausing(table, summary, parts=row_cache._parts):
    yield from parts(table, summary)
    print("writing", flush=True)
    sys.stdin.readline()

row_cache._parts = pausing
logging.basicConfig(level="INFO", stream=sys.stdout)
print("got", words_of(loaded(SPELL)), "from", len(Spelling.seen))
"""


@contextlib.contextmanager
def rank(until):
    """Start a process that prepares the words and pauses as it writes them, and wait for it to say something."""
    path = os.pathsep.join(map(str, (Path(__file__).parents[1], Path(mindtrain.__file__).parent.parent)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-u", "-c", RANK], env=os.environ | {"PYTHONPATH": path}, **pipes
    ) as process:
        try:
            assert until in process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_one_process_builds_while_another_waits():
    with rank(until="writing") as builder, rank(until="waiting for another process") as waiter:
        assert not entries()
        assert f"got {WORDS} from 3" in builder.communicate("\n")[0]
        assert f"got {WORDS} from 0" in waiter.communicate("\n")[0]


def test_a_killed_builder_is_replaced_and_cleaned_up_after():
    with rank(until="writing") as builder, rank(until="waiting for another process") as waiter:
        assert len(list(ROWS.glob("*.partial"))) == 1
        builder.kill()
        builder.wait()
        assert f"got {WORDS} from 3" in waiter.communicate("\n")[0]
    assert len(entries()) == 1 and not list(ROWS.glob("*.partial"))
