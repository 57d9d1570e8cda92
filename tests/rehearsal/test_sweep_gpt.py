"""More of benchmarks/sweep.py, in a file of its own so that the two test processes share the work."""

import pytest
import sweep

pytestmark = pytest.mark.slow


def test_float16_training_with_dropout(tmp_path):
    assert sweep.beyond_limits(sweep.train("pangu_alpha cp 910a", tmp_path)) == {}
