"""Faults planted in a copy of the package's own source, which `verify` and `rehearse` must catch."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command
from layouts import as_flags, settings_of

pytestmark = pytest.mark.slow


@pytest.fixture
def with_fault(tmp_path):
    def run(name, file, sound, faulty, case, *words):
        source = tmp_path / "source"
        if not source.exists():
            shutil.copytree(ROOT / "mindtrain", source / "mindtrain")
            (source / "configs").symlink_to(ROOT / "configs")
        text = (ROOT / "mindtrain" / file).read_text()
        assert text.count(sound) == 1
        (source / "mindtrain" / file).write_text(text.replace(sound, faulty))
        recipe = ["--config", f"{case.split()[0]}/tiny", *as_flags(settings_of(case)), *words]
        finished = command(name, "--json", *recipe, env=os.environ | {"PYTHONPATH": str(source)})
        assert finished.returncode == 1, finished.stdout + finished.stderr[-2000:]
        return json.loads(finished.stdout)

    return run


ONE_LAYER = "--model.model_config.num_hidden_layers=1"


def test_a_missing_reduction_is_caught(with_fault):
    sound = "        return stock(weight, out, _cast(dout, ms.float32))"
    report = with_fault("verify", "parallel/gradient_sums.py", sound, "        return (dout,)", "llama dp", ONE_LAYER)
    assert not report["ok"] and "the gradient of head.weight differs" in report["errors"][0]


def test_a_norm_that_counts_replicated_weights_twice_is_caught(with_fault):
    report = with_fault("verify", "training/engine.py", "float(where.is_first_copy)", "1.0", "llama dp", ONE_LAYER)
    assert not report["ok"] and "grad_norm differs" in report["errors"][0]


def test_an_inverted_attention_mask_is_caught(with_fault):
    report = with_fault("verify", "kernels/attention_masks.py", "np.triu(", "np.tril(", "qwen3", ONE_LAYER)
    assert not report["ok"] and "virtual card refused aclnnFlashAttention" in report["errors"][0]
    assert not list(Path("output").rglob("metrics.jsonl"))


def test_a_dropped_send_is_caught(with_fault):
    """The Send is lost in MindSpore's back end, so the compiler's own graph does not show it."""
    fault = "parallel/pipeline.py", "return (result,)", "return result", "qwen3_moe pp", "--do_eval=True"
    assert "The eval graph's Sends and Receives do not pair up" in with_fault("rehearse", *fault)["errors"][0]
