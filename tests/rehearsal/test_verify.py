"""`mindtrain verify` on sound jobs. benchmarks/sweep.py has many more layouts."""

import json
from pathlib import Path

import pytest
import sweep
from helpers import ready_job

from mindtrain.cli import main
from mindtrain.rehearsal.verify import TOLERANCE
from mindtrain.training.feed import Feed


@pytest.mark.slow
def test_eight_ranks_agree_with_one_device_however_their_streams_drift(capsys):
    """The recipe's dp 2 x mp 2 x pp 2, with sequence parallelism, a sharded optimiser and packed rows."""
    keys = {"runner_wrapper.max_grad_norm": 0.1, "output_dir": "out"}
    job = ready_job("qwen3_moe/tiny", keys)
    batch = Feed(job.datasets["train_dataset"], job.samplers["train_dataset"], job.layout, 0).columns(0)
    assert len(set((batch.labels != -100).sum(1))) > 1 and (batch.position_ids == 0).sum(1).min() > 1
    code = main(["verify", "--json", "--config=qwen3_moe/tiny", "--order=1", *(f"--{k}={v}" for k, v in keys.items())])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["errors"], report["ok"], report["tolerance"]) == (0, [], True, 1e-4)
    assert report["layout"].startswith("dp 2 x mp 2 x pp 2") and 0 < report["max_relative_error"] < TOLERANCE
    assert [path.name for path in Path("out").iterdir()] == ["rehearsal"] and not list(Path().rglob("*.safetensors"))


@pytest.mark.parametrize(
    "case",
    [
        "deepseek_v3 ep recompute",
        "qwen3 mp lora on_tables shallow",
        "pangu_alpha 910a",
        "qwen3 shard mp muon groups lm_z_loss shallow",
    ],
)
def test_other_layouts_agree(case, tmp_path):
    assert sweep.verify(case, tmp_path)["verify"] < TOLERANCE


def test_a_full_size_job_is_refused_at_once(capsys):
    assert main(["verify", "--config", "qwen3/finetune_8b", "--pretrained_model_dir", ""]) == 2
    assert "too large for virtual cards" in capsys.readouterr().err and not Path("output").exists()
