"""A spread of benchmarks/sweep.py: real 16-bit jobs on virtual cards train and evaluate as the CPU does."""

import pytest
import sweep

pytestmark = pytest.mark.slow


def test_a_zero_bubble_pipeline_that_several_tensors_cross(tmp_path):
    assert sweep.beyond_limits(sweep.train("qwen3_moe pp zero_bubble tied uneven_chunks", tmp_path)) == {}


def test_a_sliding_window_with_sharded_sums(tmp_path):
    assert sweep.beyond_limits(sweep.train("mistral shard shard_sums accumulate shallow", tmp_path)) == {}
