"""More of benchmarks/sweep.py, in a file of its own so that the two test processes share the work."""

import pytest
import sweep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", ["bloom sp", "pangu_alpha cp 910a"])
def test_float16_training_with_dropout(case, tmp_path):
    assert sweep.beyond_limits(sweep.train(case, tmp_path)) == {}
