import numpy as np
import pytest
import torch
import transformers

from mindtrain import registry
from mindtrain.config.schema import Component


def rates(steps, **keys):
    schedule = registry.build("schedule", Component(learning_rate=8, **keys), "lr_schedule", run_steps=12)
    return schedule(np.array(steps)).tolist()


@pytest.mark.parametrize(
    ("keys", "after_warmup"),
    [
        ({"type": "constant_with_warmup"}, [8, 8, 8, 8, 8]),
        ({"type": "linear"}, [8, 6, 4, 0, 0]),
        ({"type": "CosineWithWarmUpLR", "lr_end": 2}, [8, 5 + 3 * 0.5**0.5, 5, 2, 2]),
        ({"type": "cosine_with_restarts", "num_cycles": 2}, [8, 4, 8, 0, 0]),
        ({"type": "polynomial", "power": 2, "lr_end": 4}, [8, 6.25, 5, 4, 4]),
    ],
)
def test_rates_through_warm_up_and_decay(keys, after_warmup):
    assert rates([0, 1, 4, 6, 8, 12, 20], warmup_steps=4, warmup_lr_init=4, **keys) == pytest.approx(
        [4, 5, *after_warmup]
    )


@pytest.mark.parametrize("cycles", [0.25, 0.5, 1, 1.5])
def test_a_cosines_cycles_are_whole_periods_as_in_transformers(cycles):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=8)
    (factor,) = transformers.get_cosine_schedule_with_warmup(optimizer, 4, 12, cycles).lr_lambdas
    # From total_steps on, transformers' cosine goes on turning. MindFormers' stays at lr_end, and so does ours.
    expected = [8 * factor(step) for step in range(12)] + [0, 0]
    assert rates(range(14), type="cosine", warmup_steps=4, num_cycles=cycles) == pytest.approx(expected)


def test_a_ratio_wins_over_steps_even_at_zero():
    assert rates([0, 1], type="constant", warmup_steps=4, warmup_ratio=0) == [8, 8]
    assert rates([0, 1, 5], type="constant", warmup_ratio=0.25, total_steps=20) == pytest.approx([0, 1.6, 8])


def test_pangus_cosine_starts_at_step_0():
    keys = {"type": "PanguAlphaLR", "lr_end": 2, "warmup_steps": 4, "decay_steps": 12}
    assert rates([0, 2, 4, 6, 8, 12, 20], **keys) == pytest.approx([0, 4, 6.5, 5, 3.5, 2, 2])
