"""These run on an NPU where there is one, and otherwise on virtual cards. Alone: bash scripts/test.sh -m ascend"""

import contextlib
import io
import json
import subprocess
import sys

import pytest
from helpers import metrics, on_virtual_cards

from mindtrain.cli import main
from mindtrain.doctor import kernels
from mindtrain.doctor.kernel_cases import CASES
from mindtrain.parallel.device import has_ascend

pytestmark = [pytest.mark.ascend, pytest.mark.slow]


def on_ascend(*words):
    if has_ascend():
        finished = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    else:
        finished = on_virtual_cards(*words)
    assert finished.returncode == 0, finished.stderr[-3000:]


@pytest.fixture(scope="module")
def report():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["doctor", "--json", *([] if has_ascend() else ["--virtual"])])
    return json.loads(printed.getvalue())


@pytest.mark.parametrize("kernel", CASES)
def test_a_fused_kernel_and_its_gradients_match_the_portable_form(report, kernel):
    assert kernel in report["kernels"], report["findings"]
    result = report["kernels"][kernel]
    limit = 1e-4 if kernel in ("adamw", "cache_write", "dropout", "rope") else 2e-2
    assert result["ok"] and max([result["forward"], *result["backward"]]) < limit
    assert not [error for error in report["errors"] if error.startswith("Kernel")]


PLANTED = """
import sys
from mindspore import ops
from mindtrain.doctor import kernel_probe
from mindtrain.kernels import gelu, rms_norm, rope, swiglu

class OffByATenth(swiglu.FusedSwiglu):
    def construct(self, x):
        return self.swiglu(x, -1) * 1.1

class DoesNotTurnBack(rope.FusedRope):
    def bprop(self, x, cos, sin, out, dout):
        return dout, cos, sin

class NotANumber(gelu.FusedErfGelu):
    def construct(self, x):
        return ops.sqrt(x)

def refuse(eps):
    raise RuntimeError("no such operator")

swiglu.FusedSwiglu, rope.FusedRope = OffByATenth, DoesNotTurnBack
gelu.FusedErfGelu, rms_norm.FusedRmsNorm = NotANumber, refuse
kernel_probe.main(sys.argv[1:])
"""


def test_planted_faults_in_kernels_are_reported(tmp_path, monkeypatch):
    (script := tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.setattr(kernels, "PROBE", [sys.executable, str(script)])
    names = ["swiglu", "rope", "gelu", "adamw", "rms_norm", "loss"]
    outcome = kernels.on_virtual_card(names, None, 900)
    findings, figures = kernels.check_kernels(names, outcome, "it"), kernels.figures(outcome)
    assert [finding.status for finding in findings] == ["error", "error", "error", "ok", "error"], outcome.output
    assert figures["swiglu"]["forward"] == pytest.approx(0.1, abs=0.01)
    assert figures["rope"]["forward"] < 1e-4 < figures["rope"]["backward"][0]
    assert (findings[-1].found, findings[-1].output) == ("rms_norm failed on it.", ("RuntimeError: no such operator",))
    assert findings[-1].advice.endswith("--kernels loss")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_tiny_run_follows_the_cpus(family):
    words = ["run", f"--config={family}/tiny", "--use_parallel=False", "--batch_size=4", "--runner_config.sink_size=3"]
    on_ascend("-m", "mindtrain", *words, "--output_dir=Ascend")
    assert main([*words, "--device_target=CPU", "--output_dir=CPU"]) == 0
    assert [step["loss"] for step in metrics("Ascend")] == pytest.approx(
        [step["loss"] for step in metrics("CPU")], rel=3e-2
    )
