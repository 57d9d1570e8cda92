"""The Ascend graphs of the reward task and of generation, on virtual cards. benchmarks/sweep.py has more layouts."""

import json

import pytest
from helpers import ready_job, torch_model

from mindtrain.cli import main
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.rehearsal.card.host import Cards
from mindtrain.rehearsal.verify import TOLERANCE
from mindtrain.rehearsal.verify.training import verify_training

pytestmark = pytest.mark.slow


def test_bloom_reward_agrees_under_sequence_parallelism_with_its_dropout_on(tmp_path):
    """Flash attention takes ALiBi, the padding mask and packed dropout bits, at a padded head size of 8."""
    changes = {"parallel_config.data_parallel": 1, "runner_config.batch_size": 2, "do_eval": False}
    changes |= {
        f"model.model_config.{key}": value for key, value in dict(num_layers=1, num_heads=6, hidden_size=48).items()
    }
    job = ready_job("bloom/tiny", changes)
    assert job.choice.config.attention_dropout_rate > 0 and job.layout.sequence_parallel
    assert max(difference.error for difference in verify_training(job, Cards(), tmp_path / "logs")) < TOLERANCE


def test_prefill_and_decode_agree_under_tensor_and_pipeline_parallelism(capsys):
    torch_model("llama", "model", num_hidden_layers=3)
    ByteTokenizer().load().save_pretrained("model")
    recipe = {
        "run_mode": "predict",
        "pretrained_model_dir": "model",
        "predict_data": ["a", "Long. " * 30],
        "predict_batch_size": 2,
    }
    recipe |= {"use_parallel": True, "parallel_config": {"model_parallel": 2, "pipeline_stage": 2}}
    with open("recipe.yaml", "w") as file:
        json.dump(recipe, file)
    assert main(["verify", "--json", "--config", "recipe.yaml"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 2 + 3  # calls of prefill, and of decode
