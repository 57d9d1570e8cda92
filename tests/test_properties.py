"""What must hold for any overrides, samples, batch sizes and slicing. The examples are the same on every run."""

import copy
import itertools
import json
import math
import tempfile
from pathlib import Path

import numpy as np
from cache_helpers import table_of_samples
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import Manifest, ModelRecord, Progress
from mindtrain.checkpoint.saving import Slice, save_rank
from mindtrain.config.overrides import apply_override, parse_overrides
from mindtrain.data import packing
from mindtrain.data.corpus.blending import locate, shares
from mindtrain.data.sampler import Sampler
from mindtrain.data.samples import Sample
from mindtrain.errors import InputError
from mindtrain.parallel.slices import CompiledSplit, as_index

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

names = st.sampled_from(["a", "b", "weight_decay"])
words = st.text("ab 字#:,-'", max_size=6)
scalars = st.booleans() | st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars | words, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner), max_leaves=8
)


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


@seeded
@given(st.dictionaries(names, values, min_size=1), values, st.sampled_from(["space", "equals", "options"]), st.data())
def test_an_override_sets_its_key_and_no_other(recipe, value, form, data):
    path = data.draw(st.sampled_from([path for path, _ in leaves(recipe)]))
    key, text = ".".join(map(str, path)), json.dumps(value, ensure_ascii=False)
    typed = {"space": [f"--{key}", text], "equals": [f"--{key}={text}"], "options": ["--options", f"{key}={text}"]}
    changed = copy.deepcopy(recipe)
    for pair in parse_overrides([f"--{key}", "earlier", *typed[form]]).items():
        apply_override(changed, *pair)
    others = {place: leaf for place, leaf in leaves(recipe) if place != path}
    assert dict(leaves(changed)) == others | dict(leaves(value, path))


@seeded
@given(st.text(min_size=1))
def test_a_path_stays_as_typed(text):
    assume(text[0] not in "[{" and text not in ("None", "null", "''", '""'))
    assert parse_overrides([f"--output_dir={text}"]) == {"output_dir": text}


@seeded
@given(
    st.lists(st.text("-=.01a[]{}&*!:'\" \t\n", max_size=8) | st.sampled_from(["--a.0", "--a", "--options"]), max_size=5)
)
def test_any_command_line_is_applied_or_refused(typed):
    recipe = {"a": [1]}
    try:
        overrides = parse_overrides(typed)
        for pair in overrides.items():
            apply_override(recipe, *pair)
    except InputError as error:
        assert all(error.problems)
    else:
        assert all(key.split(".")[0] in recipe for key in overrides)


def numbered(lengths):
    ends = np.cumsum(lengths)
    return [Sample(np.arange(end - n, end), np.arange(end - n, end) + 1, np.arange(n)) for end, n in zip(ends, lengths)]


def rows_of(strategy, lengths, seq_length):
    """Each row's samples, having checked that no row ends inside one."""
    order, sizes = strategy(lengths, seq_length)
    ends = np.cumsum(lengths[order]).tolist()
    firsts = [0, *(ends.index(end) + 1 for end in np.cumsum(sizes))]
    return [order[first:stop].tolist() for first, stop in itertools.pairwise(firsts)]


@seeded
@given(st.lists(st.integers(1, 12), max_size=60), st.integers(12, 20), st.sampled_from([1, 30]))
def test_whole_samples_are_each_packed_once(lengths, seq_length, copies):
    lengths = np.array(lengths * copies, int)
    in_order, fitted = (rows_of(strategy, lengths, seq_length) for strategy in (packing.in_order, packing.best_fit))
    assert list(itertools.chain(*in_order)) == sorted(itertools.chain(*fitted)) == list(range(len(lengths)))
    sizes = [lengths[row].tolist() for row in in_order + fitted]
    assert all(0 < sum(row) <= seq_length for row in sizes)
    assert all(sum(row) + following[0] > seq_length for row, following in itertools.pairwise(sizes[: len(in_order)]))
    if copies == 1:  # within a window, no two rows could have been one
        assert sum(sorted(map(sum, sizes[len(in_order) :]))[:2]) > seq_length or len(fitted) < 2


@seeded
@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.integers(1, 16))
def test_truncate_fills_every_row_and_keeps_every_target(lengths, seq_length):
    table = packing.cut_to_fill(table_of_samples(numbered(lengths)), seq_length)
    rows = [Sample(row["input_ids"], row["targets"], row["position_ids"]) for row in table]
    assert [len(row.input_ids) for row in rows[:-1]] == [seq_length] * (math.ceil(sum(lengths) / seq_length) - 1)
    ids, targets, positions = map(np.concatenate, zip(*rows))
    assert ids.tolist() == list(range(sum(lengths))) and (targets == ids + 1).all()
    starts = {0, *np.cumsum(lengths)[:-1].tolist(), *range(0, sum(lengths), seq_length)}
    assert positions.tolist() == [token - max(start for start in starts if start <= token) for token in ids]


@seeded
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.integers(0, 2**32 - 1), st.data())
def test_a_resumed_sampler_goes_on_from_the_same_row_at_any_batch(rows, batch, later_batch, shuffle, seed, data):
    def drawn(sampler, steps):
        return [row for step in steps for row in sampler.indices(step).tolist()]

    unbroken = Sampler(rows, batch, shuffle, seed, drop_remainder=False)
    order = drawn(unbroken, range(unbroken.total_steps(3)))
    assert [sorted(order[start : start + rows]) for start in range(0, len(order), rows)] == [list(range(rows))] * 3
    stop = data.draw(st.integers(0, unbroken.total_steps(3)))
    resumed = Sampler(rows, later_batch, shuffle, seed, drop_remainder=False, start=unbroken.position(stop))
    assert drawn(unbroken, range(stop)) + drawn(resumed, range(stop, resumed.total_steps(3))) == order
    dropping = Sampler(rows, batch, shuffle, seed)
    assert drawn(dropping, range(dropping.total_steps(1))) == order[: rows - rows % batch]


@seeded
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.integers(1, 200))
def test_a_blend_keeps_to_its_weights_all_along(weights, total):
    counts, seen = shares(weights, total), [0] * len(weights)
    for row in range(total):
        stream, number = locate(row, counts)
        assert number == seen[stream]
        seen[stream] += 1
        assert all(abs(n - (row + 1) * w / sum(weights)) <= len(weights) + 1 for n, w in zip(seen, weights))
    assert all(abs(count - total * weight / sum(weights)) <= 1 for count, weight in zip(seen, weights))


@st.composite
def layouts(draw):
    """Each rank's split of a tensor of 3 axes. The last axis of the device matrix is its copies."""
    matrix, copies = draw(st.lists(st.integers(1, 2), min_size=2, max_size=2)), draw(st.integers(1, 3))
    tensor_map = draw(st.permutations([2, 1, -1]))
    sharing = draw(st.sampled_from([1, copies]))
    ranks = range(math.prod(matrix) * copies)
    return [CompiledSplit([*matrix, copies], tensor_map, rank % sharing, sharing) for rank in ranks]


@settings(seeded, max_examples=40)
@given(layouts(), layouts(), st.booleans())
def test_a_tensor_saved_on_one_layout_reads_back_on_any_other(saved_as, loaded_as, integrate):
    shape = (12, 4, 2)
    tensor = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    progress = Progress(step=1, passes=0, row=0, seed=0, global_batch=1, dataset="", scalars={})
    model = ModelRecord(architecture="", config_type="", settings={}, seq_length=1)
    header = Manifest(run="", saved_at=0, progress=progress, model=model, tensors={})
    with tempfile.TemporaryDirectory() as folder:
        for rank, split in enumerate(saved_as):
            place = split.placement(shape, rank)
            own = {"w": Slice(shape, place.region, tensor[as_index(place.region)].copy)} if place.is_first_copy else {}
            save_rank(Path(folder), header, own, rank, len(saved_as), integrate)
        checkpoint = Checkpoint(Path(folder))
        for rank, split in enumerate(loaded_as):
            region = split.placement(shape, rank).region
            assert (checkpoint.read("w", region) == tensor[as_index(region)]).all()
