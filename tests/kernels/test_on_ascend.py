"""These run on an NPU where there is one, and otherwise on virtual cards. Alone: bash scripts/test.sh -m ascend"""

import json
import subprocess
import sys

import ascend_probe
import pytest
from helpers import metrics, on_virtual_cards

from mindtrain.cli import main
from mindtrain.parallel.device import has_ascend

pytestmark = [pytest.mark.ascend, pytest.mark.slow]


def on_ascend(*words):
    if has_ascend():
        finished = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    else:
        finished = on_virtual_cards(*words)
    assert finished.returncode == 0, finished.stderr[-3000:]


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("probe"))
        on_ascend(ascend_probe.__file__, "errors.json")
    return json.loads((folder / "errors.json").read_text())


@pytest.mark.parametrize("kernel", ascend_probe.CASES)
def test_a_fused_kernel_and_its_gradients_match_the_portable_form(probed, kernel):
    assert probed[kernel] and all(
        error < (1e-4 if kernel in ("adamw", "dropout", "rope") else 2e-2) for error in probed[kernel]
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_tiny_run_follows_the_cpus(family):
    words = ["run", f"--config={family}/tiny", "--use_parallel=False", "--batch_size=4", "--runner_config.sink_size=3"]
    on_ascend("-m", "mindtrain", *words, "--output_dir=Ascend")
    assert main([*words, "--device_target=CPU", "--output_dir=CPU"]) == 0
    assert [step["loss"] for step in metrics("Ascend")] == pytest.approx(
        [step["loss"] for step in metrics("CPU")], rel=3e-2
    )
