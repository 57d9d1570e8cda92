"""A job is never changed once it has been made."""

from dataclasses import FrozenInstanceError

import pytest
from helpers import random_samples, ready_job, small_recipe

from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.training.job import TRAIN, prepare_job


def test_neither_a_job_nor_its_containers_can_be_changed():
    job = ready_job(small_recipe(".", random_samples([8, 8])))
    with pytest.raises(FrozenInstanceError):
        job.rows = None
    for container in (job.datasets, job.samplers):
        with pytest.raises(TypeError):
            container[TRAIN] = None
    with pytest.raises(InputError, match="^wrong$"):
        job.with_problems("wrong", "wrong").require_everything()
    job.require_everything()


def test_asking_for_everything_leaves_missing_inputs_apart_from_the_problems():
    job = prepare_job(load_recipe("qwen3/finetune_8b", {"pretrained_model_dir": ""}), None)
    with pytest.raises(InputError):
        job.require_everything()
    assert job.missing_data and not job.problems.found


def test_a_model_that_cannot_be_read_is_not_also_blamed_on_a_datasets_length():
    loader = {"type": "BlendedMegatronDatasetDataLoader", "config": {}}
    keys = {"model.model_config.type": "nothing", "train_dataset.data_loader": loader}
    (problem,) = prepare_job(small_recipe(".", [], keys), 1).problems.found
    assert problem.startswith("model.model_config.type")
    keys["train_dataset.data_loader"] = loader | {"shufle": True}
    assert "shufle" in prepare_job(small_recipe(".", [], keys), 1).problems.found[1]


@pytest.mark.parametrize("layers, stages, stays_on", [(8, 1, True), (9, 1, False), (18, 2, True)])
def test_sums_are_sharded_only_where_that_compiles(caplog, layers, stages, stays_on):
    keys = {
        "model.model_config.num_hidden_layers": layers,
        "parallel_config.pipeline_stage": stages,
        "runner_config.gradient_accumulation_steps": 2,
        "parallel.parallel_optimizer_config.gradient_accumulation_shard": True,
        "recompute_config": {"recompute": True, "parallel_optimizer_comm_recompute": True},
    }
    job = ready_job("qwen3/tiny", keys)
    sharding = job.recipe.parallel.parallel_optimizer_config
    assert (sharding.gradient_accumulation_shard, job.layout.regathers_weights) == (stays_on, stays_on)
    assert ("turned off" in caplog.text) != stays_on
