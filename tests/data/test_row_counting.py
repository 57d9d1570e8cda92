"""Packing and counting work on blocks of tokens, and account for every record. Workers keep the order."""

import os
import random
from pathlib import Path

import pytest
from cache_helpers import SPELL, loaded, words_of, write_words

from mindtrain.config.recipe import load_recipe, with_overrides
from mindtrain.data import packing, tables
from mindtrain.data.workers import map_in_order
from mindtrain.errors import InputError
from mindtrain.models.selection import choose_model
from mindtrain.training.datasets import build_datasets

LENIENT = {"max_dropped_share": 1}


def from_records(records, *handlers, **keys):
    Path("words.jsonl").write_text("\n".join(str(record).replace("'", '"') for record in records))
    return loaded(*handlers, **keys)


@pytest.mark.parametrize("block", [1, 50, 2**18])
@pytest.mark.parametrize(
    ("strategy", "fingerprint"),
    [
        (None, "035d57b73a2553b4cd3b8092533c169e"),
        ("pack", "a49f5b8fdbbf2d11350666d1f95bc38b"),
        ("best_fit", "832abb792c6660c626037f22d475a13c"),
        ("truncate", "13d0db0d013a84c89b1c1b5269752b22"),
    ],
)
def test_rows_are_those_of_the_last_release_whatever_the_block(strategy, fingerprint, block, monkeypatch):
    """The fingerprints come from the code that packed and counted one record at a time."""
    monkeypatch.setattr(tables, "TOKENS_A_BLOCK", block)
    monkeypatch.setattr(packing, "_ROWS_A_WINDOW", 4)
    rng = random.Random(0)
    write_words("".join(rng.choices("abc ", k=rng.randint(1, 20))) for _ in range(200))
    handlers = [{"type": "PackingHandler", "pack_strategy": strategy}] * bool(strategy)
    section = LENIENT | {"eod_reset": True, "eod_id": ord(" ")}
    assert loaded(SPELL, *handlers, section=section, seq_length=16).fingerprint() == fingerprint


@pytest.mark.parametrize("handlers", [[], [{"type": "PackingHandler"}]])
def test_a_token_outside_the_vocabulary_is_found_in_a_table(handlers):
    write_words(["abc", "abz", "ab"])
    with pytest.raises(InputError, match="record 2: input_ids holds 122, outside the model's vocab_size of 100"):
        loaded(SPELL, *handlers, vocab_size=100)


RECORDS = [
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "source": "web"},
    {"input_ids": [1, 2, 3], "labels": [-100, -100, -100]},
    {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [1, 2, 3, 4, 5, 6]},
    {"input_ids": [1, 2, 3, 4, 5, 6, 7], "labels": [-100] * 6 + [7]},
]


def test_the_summary_accounts_for_tokenised_records():
    summary = from_records(RECORDS, section=LENIENT, seq_length=4).source.summary
    assert (summary.records, summary.cut, summary.rows, summary.tokens, summary.targets) == (4, 1, 2, 7, 6)
    assert summary.unused_fields == {"source": 1} and summary.lengths == {3: 1, 1: 1, 6: 1, 7: 1}
    assert summary.first_dropped == {
        "none of their tokens is a target": "words.jsonl, line 2, record 2",
        "they have no target within model.model_config.seq_length, 4": "words.jsonl, line 4, record 4",
    }
    with pytest.raises(InputError, match="2 of its 4 records would be dropped.*max_dropped_share"):
        from_records(RECORDS, seq_length=4)


@pytest.mark.parametrize(("strategy", "dropped"), [("pack", 3), ("truncate", 1)])
def test_packing_counts_records_and_not_the_rows_that_hold_only_a_prompt(strategy, dropped):
    handler = {"type": "PackingHandler", "pack_strategy": strategy}
    summary = from_records(RECORDS, handler, section=LENIENT, seq_length=3).source.summary
    assert (summary.records, summary.dropped.total(), summary.unused_fields) == (4, dropped, {"source": 1})


def test_plain_text_is_pointed_to_its_loader():
    with pytest.raises(InputError, match="line 1, record 1: .* TextCorpusDataLoader"):
        from_records([{"text": "Owls hunt at night."}])


def test_table_methods_reorder_tokenised_rows():
    write_words(["a", "bb", "ccc", "dddd"])
    methods = {"type": "select", "indices": [3, 0, 3, 2]}, {"type": "skip", "n": 1}
    assert words_of(loaded(SPELL, *methods)) == ["a", "dddd", "ccc"]


def test_a_few_tasks_stay_in_this_process_and_many_do_not():
    def work(task):
        return task, os.getpid()

    assert list(map_in_order(work, [7], 8, processes=True)) == [(7, os.getpid())]
    tasks, processes = zip(*map_in_order(work, range(20), 2, processes=True))
    assert tasks == tuple(range(20)) and os.getpid() not in processes


def test_a_task_too_deep_to_send_is_still_done():
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert list(map_in_order(len, [[], deep, [1, 2], []], 2, processes=True)) == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (5, True)),
        ({"python_multiprocessing": False}, (5, False)),
        ({"num_parallel_workers": 2}, (2, False)),
        ({"num_parallel_workers": 2, "python_multiprocessing": True}, (2, True)),
    ],
)
def test_every_core_gets_a_process_unless_the_recipe_says_otherwise(keys, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(5)))
    recipe = load_recipe("llama/tiny", {"train_dataset": {"data_loader": {"type": "HFDataLoader"}} | keys})
    # Applying overrides writes out every default, and that must not count as the user's choice.
    recipe = with_overrides(recipe, {"train_dataset.data_loader.dataset_dir": "words.jsonl"})
    datasets, problems = build_datasets(recipe, choose_model(recipe), None, None, None)
    assert not problems
    source = datasets["train_dataset"].loader.source
    assert (source.workers, source.uses_processes) == expected
