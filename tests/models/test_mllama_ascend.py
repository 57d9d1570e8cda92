"""Mllama through the Ascend compiler and on virtual cards. benchmarks/sweep.py runs more layouts."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import command, metrics, on_virtual_cards, ready_job, save_recipe
from vision_helpers import TEXT, VISION, picture, talk, vision_recipe

from mindtrain.rehearsal.card.host import Cards
from mindtrain.rehearsal.graph import RankGraph
from mindtrain.rehearsal.verify import TOLERANCE
from mindtrain.rehearsal.verify.training import verify_training
from mindtrain.training.feed import Feed

pytestmark = pytest.mark.slow

ONE_LAYER_OF_EACH_KIND = {f"{VISION}.num_hidden_layers": 1, f"{VISION}.intermediate_layers_indices": [0, 1]}
FROZEN = {"model.model_config.stage": 1, "model.model_config.freeze_vision": True}


def test_four_ranks_with_sequence_parallelism_agree_with_one_device(tmp_path):
    """The `verify` command turns dropout off, so the comparison is called directly."""
    keys = {"train_dataset.data_loader.shuffle": False, f"{TEXT}.attention_dropout": 0.2}
    # The text model's other layers are Llama's, which other tests split in the same way.
    keys |= {f"{TEXT}.num_layers": 1, f"{TEXT}.cross_attention_layers": [0]}
    job = ready_job("mllama/tiny", ONE_LAYER_OF_EACH_KIND | keys)
    assert (job.layout.dp, job.layout.mp, job.layout.sequence_parallel) == (2, 2, True)
    assert job.choice.config.attention_dropout == 0.2
    # Gates that start at 0 would hide all that lies behind them.
    job.weights.specs |= {
        name: replace(spec, mean=0.6) for name, spec in job.weights.specs.items() if spec.shape == (1,)
    }
    feeds = [Feed(job.datasets["train_dataset"], job.samplers["train_dataset"], job.layout, rank) for rank in (0, 2)]
    images_in_rows = [(feed.columns(0).aspect_ratio_ids > 0).sum(1).tolist() for feed in feeds]
    assert images_in_rows == [[1, 2], [1, 0]]
    assert [each for each in verify_training(job, Cards(), tmp_path) if each.error > TOLERANCE] == []


def test_all_three_attentions_are_fused_and_frozen_weights_get_no_gradient_work():
    keys = ONE_LAYER_OF_EACH_KIND | FROZEN | {"recompute_config.recompute": False}
    keys |= {f"{TEXT}.cross_attention_layers": [0], f"{TEXT}.intermediate_size": 80}
    finished = command("rehearse", "--json", "--config", "mllama/tiny", *(f"--{key}={keys[key]}" for key in keys))
    (rank,) = json.loads(finished.stdout)["ranks"]
    kernels, operations = rank["fused_kernels"], list(RankGraph(Path(rank["graph"])).operations())
    assert (kernels["FlashAttentionScore"], kernels["FlashAttentionScoreGrad"]) == (2 + 2, 2)
    assert kernels["AdamW"] == 2 + 12, "the projector's weights, and the cross layer's"
    assert set(rank["host_operators"]) == {"TensorToScalar"} and rank["aicpu_operators"] == []
    # Both text layers have a gate and up matrix, of which a rank holds [64, 80]. Only the first one's trains.
    assert sum(each.name == "MatMul" and each.results[0].shape == (64, 80) for each in operations) == 1


def test_with_data_sinking_an_image_that_goes_bad_ends_the_run_at_its_step():
    records = [talk("Q", "A", image=picture(f"{number}.png", 8, 8)) for number in range(8)]
    recipe = vision_recipe(".", records, ONE_LAYER_OF_EACH_KIND | FROZEN | {"context.device_target": "Ascend"})
    script = (
        "import os; from mindtrain.config.recipe import load_recipe\n"
        "from mindtrain.training.job import prepare_job; from mindtrain.training.trainer import Trainer\n"
        f"job = prepare_job(load_recipe({save_recipe(recipe)!r}), 1)\n"
        "job.datasets['train_dataset'].fingerprint(); os.remove('5.png'); Trainer(job).run()"
    )
    assert "record 6: there is no image file '5.png'" in on_virtual_cards("-c", script).stderr
    assert len(metrics("output")) == 5 and Path("output/checkpoint/mllama-00000005/manifest.json").exists()
