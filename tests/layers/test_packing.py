"""What a rank holds of a packed weight, against the same arrays cut and joined with NumPy."""

from pathlib import Path

import numpy as np
import pytest
from helpers import ready_job

from mindtrain import registry
from mindtrain.checkpoint.sources import specs_of
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.embedding import Embedding
from mindtrain.layers.head import LanguageModelHead
from mindtrain.layers.packing import joined, padded, with_slots_merged
from mindtrain.layers.setup import Precision, Setup
from mindtrain.layers.weights import Role, WeightSpec
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.slices import CompiledSplit, as_index, shape_of
from mindtrain.rows import RowShape


def spec(name, shape, split):
    return WeightSpec(shape, split, 0.0, 0.02, Role.MATRIX, name)


def assert_slices_hold(packed, stored, expected, mp, shards):
    """Every rank's slice is its part of `expected`, and the slices hold each stored number once."""
    assert packed.shape == expected.shape
    tensor_map = [0 if axis == "mp" else -1 for axis in packed.split]
    seen = {name: np.zeros(values.shape) for name, values in stored.items()}
    for rank in range(mp * shards):
        region = CompiledSplit((shards, mp), tensor_map, rank // mp, shards).placement(packed.shape, rank).region
        held = np.zeros(shape_of(region))
        for part in packed.packing.parts(region):
            part.view(held)[...] = stored[part.spec.name][as_index(part.region)]
            seen[part.spec.name][as_index(part.region)] += 1
        np.testing.assert_array_equal(held, expected[as_index(region)])
    assert all((counts == 1).all() for counts in seen.values())


LAYOUTS = pytest.mark.parametrize("mp, shards", [(1, 1), (2, 1), (1, 4), (4, 2), (2, 8)])
RNG = np.random.default_rng(0)


@LAYOUTS
def test_each_rank_has_its_own_queries_then_keys_then_values(mp, shards):
    stored = {name: RNG.normal(size=(rows, 3)) for name, rows in {"q": 32, "k": 8, "v": 8}.items()}
    packed = joined([spec(name, values.shape, ("mp", None)) for name, values in stored.items()], mp)
    expected = np.concatenate([np.split(values, mp)[rank] for rank in range(mp) for values in stored.values()])
    assert_slices_hold(packed, stored, expected, mp, shards)


@LAYOUTS
def test_each_rank_has_its_gate_columns_then_the_same_up_columns(mp, shards):
    values = RNG.normal(size=(8, 5, 2, 12))
    packed = with_slots_merged(spec("gate_up", values.shape, (None, None, None, "mp")))
    columns = [np.split(values[:, :, slot], mp, 2)[rank] for rank in range(mp) for slot in (0, 1)]
    assert_slices_hold(packed, {"gate_up": values}, np.concatenate(columns, 2), mp, shards)


@pytest.mark.parametrize("mp, shards, rows", [(2, 1, 64), (4, 2, 64), (8, 4, 128)])
def test_a_vocabulary_is_padded_with_zeros_that_are_never_saved(mp, shards, rows):
    values = RNG.normal(size=(37, 3))
    packed = padded(spec("weight", values.shape, ("mp", None)), mp)
    assert_slices_hold(packed, {"weight": values}, np.pad(values, ((0, rows - 37), (0, 0))), mp, shards)


def test_a_head_that_is_tied_to_a_whole_table_loses_no_word():
    mesh = Mesh(Layout(1, 1, 1, mp=2, partitioned=True), connect=False)
    setup = Setup(mesh, KernelChoice(), Precision(), RowShape(4))
    head = LanguageModelHead(setup, 37, 8, Embedding(setup, 37, 8, always_whole=True).weight)
    assert 2 * head.projection.own_words >= 37


def shapes(recipe, overrides):
    model = ready_job(recipe, overrides, devices=None).meta_model
    held = {weight.name: weight.shape for weight in model.get_parameters()}
    return held, {name: stored.shape for name, stored in specs_of(model).items()}


def test_only_an_elementwise_optimiser_is_given_packed_weights_and_both_store_the_same():
    held, stored = shapes("qwen3/tiny", {})
    assert (held["layers.0.attention.q_k_v"], held["layers.0.mlp.gate_up"]) == ((128, 64), (64, 192))
    plugins = {"register_path": str(Path(__file__).parents[1] / "plugins"), "optimizer": {"type": "Orthogonal"}}
    try:
        assert shapes("qwen3/tiny", plugins) == (stored, stored)
    finally:
        registry.forget_user_code()
