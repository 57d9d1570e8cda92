"""The two ways to compile less: one graph for like layers, and graphs kept on disk."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import metrics, on_virtual_cards, ready_job, stored_tensors
from layouts import as_flags
from mindspore import Tensor

from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.rehearsal.card.host import Cards
from mindtrain.rehearsal.verify import TOLERANCE
from mindtrain.rehearsal.verify.training import verify_training
from mindtrain.training import compile_cache
from mindtrain.training.compile_cache import fingerprint
from mindtrain.training.layer_graphs import kinds_of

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
    assert kinds(ready_job(recipe, changes).meta_model.backbone) == expected


def test_a_frozen_weight_or_an_attribute_of_unknown_kind_sets_a_layer_apart():
    model = ready_job("qwen3/tiny", FIVE_LAYERS).meta_model.backbone
    model.layers[1].trainable_params()[0].requires_grad = False
    model.layers[3].extra, model.layers[4].extra = object(), object()
    assert kinds(model) == [[0, 2], [1], [3], [4]]


def test_layers_that_share_a_graph_get_seeds_of_their_own():
    reseeds = ready_job("pangu_alpha/tiny", {"context.device_target": "CPU"}).meta_model.backbone.reseeds
    seeds = np.array([[0], [1], [2], [2**30]], np.int32)
    own = np.hstack([reseed.local(Tensor(seeds)).asnumpy() for reseed in reseeds])
    assert not own[0].any(), "a seed of 0 turns dropout off"
    assert len({0, *own[1:3].flat}) == 1 + 2 * len(reseeds) and own[3].all()


def test_a_shared_graph_agrees_with_one_device_under_dropout_and_recomputation(tmp_path):
    changes = {"context.share_layer_graphs": True, "recompute_config.recompute": True, "do_eval": False}
    job = ready_job("pangu_alpha/tiny", TWO_RANKS | changes)
    assert job.choice.config.dropout_rate > 0 and kinds(job.meta_model.backbone) == [[0, 1], [2]]
    cards = Cards(trace=tmp_path / "trace.txt")
    assert max(difference.error for difference in verify_training(job, cards, tmp_path / "logs")) < TOLERANCE
    # A job that recomputed nothing would agree too. With recomputation, each layer's attention runs forward twice.
    is_backward = ["Grad" in line for line in cards.trace.read_text().splitlines() if "FlashAttention" in line]
    assert is_backward.count(False) == 2 * is_backward.count(True) > 0


def test_the_cache_is_named_after_what_shapes_the_graph():
    def named(changes):
        job = ready_job("qwen3/tiny", changes)
        return fingerprint(job, job.kernels(DEFAULT_CHIP))

    plain = named({})
    assert named({"output_dir": "elsewhere", "callbacks": []}) == plain
    edits = {f"{SETTINGS}.rms_norm_eps": 1e-3, "optimizer.eps": 1e-3, "runner_wrapper.max_grad_norm": 0.5}
    assert len({plain, *(named({key: value}) for key, value in edits.items())}) == 1 + len(edits)


@pytest.mark.parametrize("other_rank_has_them", [True, False])
def test_saved_graphs_are_used_only_if_every_rank_has_all_of_its_own(other_rank_has_them, monkeypatch):
    job = ready_job("qwen3/tiny", {"context.enable_compile_cache": True, "context.compile_cache_path": "cache"})
    hosts = SimpleNamespace(rank=0, any=lambda flag: flag or not other_rank_has_them, patiently=lambda work: work())

    def finds_graphs(error=None):
        monkeypatch.setattr(compile_cache, "_is_first_job", True)
        with contextlib.suppress(KeyboardInterrupt), compile_cache.compiling(job, hosts, job.kernels(DEFAULT_CHIP)):
            graph = next(Path("cache").glob("*/rank_0")) / "graph"
            was_there = graph.exists()
            graph.touch()
            if error:
                raise error
        return was_there

    monkeypatch.setenv("MS_COMPILER_CACHE_PATH", "")
    assert [finds_graphs(KeyboardInterrupt), finds_graphs(), finds_graphs()] == [False, False, other_rank_has_them]


def test_a_second_start_runs_the_saved_graphs():
    keys = TWO_RANKS | {f"{SETTINGS}.num_hidden_layers": 1, "do_eval": True, "num_samples": 4, "tensorboard": False}
    keys |= {"context.enable_compile_cache": True, "context.compile_cache_path": "cache"}

    def start(output):
        words = ["launch", "--workers=2", "--config=qwen3/tiny", *as_flags(keys | {"output_dir": output})]
        finished = on_virtual_cards("-m", "mindtrain", *words, env={"GLOG_v": "2"})
        assert finished.returncode == 0, finished.stderr[-3000:]
        logs = [Path(output, f"msrun_log/worker_{rank}.log").read_text() for rank in range(2)]
        tensors = stored_tensors(max(Path(output, "checkpoint").iterdir()))
        results = {name: tensor.tobytes() for name, tensor in tensors.items()}, metrics(output)[-1]["eval_loss"]
        return ["Use the compilation cache" in log for log in logs], results

    were_loaded, compiled = start("first")
    are_loaded, loaded = start("second")
    assert (were_loaded, are_loaded) == ([False, False], [True, True]) and loaded == compiled
