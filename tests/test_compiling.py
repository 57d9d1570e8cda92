"""The two ways to compile less: one graph for like layers, and graphs kept on disk."""

from pathlib import Path

import numpy as np
import pytest
from helpers import ready_job
from mindspore import Tensor

from mindtrain.config.recipe import with_overrides
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.layer_graphs import kinds_of
from mindtrain.rehearsal.graph import RankGraph
from mindtrain.rehearsal.ranks import Request, compile_ranks
from mindtrain.rehearsal.rehearse import for_dry_run
from mindtrain.rehearsal.verify import TOLERANCE, verify
from mindtrain.training.compile_cache import fingerprint

SETTINGS = "model.model_config"
TWO_RANKS = {"parallel_config.model_parallel": 1, "parallel_config.pipeline_stage": 1}
FIVE_LAYERS = TWO_RANKS | {f"{SETTINGS}.num_hidden_layers": 5}


def kinds(model):
    layers = list(model.layers)
    return [[layers.index(layer) for layer in kind] for kind in kinds_of(layers)]


@pytest.mark.parametrize(
    "recipe, changes, expected",
    [
        ("qwen3/tiny", FIVE_LAYERS, [[0, 1, 2, 3, 4]]),
        ("qwen3/tiny", FIVE_LAYERS | {"recompute_config.recompute": [2]}, [[0, 1], [2, 3, 4]]),
        # The tally of router losses starts in the first two layers, and is summed in the last.
        ("qwen3_moe/tiny", FIVE_LAYERS, [[0], [1], [2, 3], [4]]),
        (
            "pangu_alpha/tiny",
            TWO_RANKS | {f"{SETTINGS}.num_layers": 5, f"{SETTINGS}.mask_layerWithHead_config": {0: [1], 2: [3]}},
            [[0], [1, 3], [2], [4]],
        ),
    ],
)
def test_only_layers_that_compute_the_same_share_a_graph(recipe, changes, expected):
    assert kinds(ready_job(recipe, changes).outline) == expected


def test_a_frozen_weight_or_an_attribute_of_unknown_kind_sets_a_layer_apart():
    model = ready_job("qwen3/tiny", FIVE_LAYERS).outline
    model.layers[1].trainable_params()[0].requires_grad = False
    model.layers[3].extra, model.layers[4].extra = object(), object()
    assert kinds(model) == [[0, 2], [1], [3], [4]]


def test_layers_that_share_a_graph_get_seeds_of_their_own():
    reseeds = ready_job("pangu_alpha/tiny", {"context.device_target": "CPU"}).outline.reseeds
    seeds = np.array([[0], [1], [2], [2**30]], np.int32)
    own = np.hstack([reseed.local(Tensor(seeds)).asnumpy() for reseed in reseeds])
    assert not own[0].any(), "a seed of 0 turns dropout off"
    assert len({0, *own[1:3].flat}) == 1 + 2 * len(reseeds) and own[3].all()


def test_a_shared_graph_agrees_with_one_device_under_dropout_and_recomputation(tmp_path):
    changes = {"context.share_layer_graphs": True, "recompute_config.recompute": True, "do_eval": False}
    job = ready_job("pangu_alpha/tiny", TWO_RANKS | changes)
    assert job.choice.config.dropout_rate > 0 and kinds(job.outline) == [[0, 1], [2]]
    assert max(difference.error for difference in verify(job, DEFAULT_CHIP, tmp_path / "graphs")) < TOLERANCE


def test_the_cache_is_named_after_what_shapes_the_graph():
    def named(changes):
        job = ready_job("qwen3/tiny", changes)
        return fingerprint(job, job.kernels(DEFAULT_CHIP))

    plain = named({})
    assert named({"output_dir": "elsewhere", "callbacks": []}) == plain
    edits = {f"{SETTINGS}.rms_norm_eps": 1e-3, "optimizer.eps": 1e-3, "runner_wrapper.max_grad_norm": 0.5}
    assert len({plain, *(named({key: value}) for key, value in edits.items())}) == 1 + len(edits)


def test_a_second_start_runs_the_saved_graphs_unless_saving_them_was_cut_short(tmp_path):
    Path("spy").mkdir()
    Path("spy/queue_name.py").write_text(
        "from mindspore.graph.api import _cell_graph_executor as executor\nopen_queue = executor.init_dataset\n"
        "executor.init_dataset = lambda name, *a, **k: print('Filling', name, flush=True) or open_queue(name, *a, **k)"
    )
    job = ready_job("qwen3/tiny", TWO_RANKS | {f"{SETTINGS}.num_hidden_layers": 1, "do_eval": True})
    changes = {"context.enable_compile_cache": True, "register_path": str(tmp_path / "spy")}
    recipe = with_overrides(for_dry_run(job.recipe, tmp_path), changes)
    request = Request(
        recipe=recipe, devices=2, chip=DEFAULT_CHIP, rows=job.rows, rates=job.rates().tolist(), plans_memory=True
    )

    def start():
        (rank,) = compile_ranks(request, [1], tmp_path)
        graphs = [
            sorted(repr((operation.name, operation.results)) for operation in RankGraph(path).operations())
            for path in (rank.graph, rank.evaluation_graph)
        ]
        log = rank.log.read_text()
        (reads,) = (operation for operation in RankGraph(rank.graph).operations() if operation.name == "GetNext")
        assert f"Filling {reads.attributes['shared_name']}\n" in log, "the graph would wait on another queue"
        return "Use the compilation cache" in log, graphs, rank.tensors

    (was_loaded, *compiled), (is_loaded, *loaded) = start(), start()
    assert (was_loaded, is_loaded) == (False, True) and loaded == compiled
    (marker,) = Path("compile_cache").rglob("complete")
    marker.unlink()
    assert start() == (False, *compiled)
