"""A dynamic loss scale on virtual cards, whether they store infinities or saturate."""

import pytest
from helpers import metrics, on_virtual_cards

pytestmark = pytest.mark.slow

SCALE = "runner_wrapper.scale_sense"
KEYS = {"use_parallel": False, "batch_size": 2, "num_samples": 12, "model.model_config.num_layers": 1}
KEYS |= {f"{SCALE}.loss_scale_value": 2**32, f"{SCALE}.scale_factor": 1024, f"{SCALE}.scale_window": 2}
KEYS |= {"do_eval": False, "tensorboard": False}


@pytest.mark.parametrize(
    ("chip", "mode"), [("Ascend910B1", "INFNAN_MODE"), ("Ascend910B1", "SATURATION_MODE"), ("Ascend910A", "")]
)
def test_just_the_steps_that_overflow_are_skipped(chip, mode):
    """Gradients near 1 overflow float16, whose largest number is just under 2^16, at scales of 2^22 and above."""
    words = ["-m", "mindtrain", "run", "--config=bloom/tiny", *(f"--{key}={value}" for key, value in KEYS.items())]
    finished = on_virtual_cards(*words, options=["--chip", chip], env={"MS_ASCEND_CHECK_OVERFLOW_MODE": mode})
    assert finished.returncode == 0, finished.stderr[-3000:]
    steps = metrics("output/bloom_tiny")
    assert [step["loss_scale"] for step in steps] == [2**power for power in (32, 22, 12, 12, 22, 12)]
    assert [step["overflow"] for step in steps] == [True, True, False, False, True, False]
    assert all(step["grad_norm"] is None if step["overflow"] else step["grad_norm"] < 100 for step in steps)
