"""A spread of benchmarks/sweep.py: real 16-bit jobs on virtual cards train and evaluate as the CPU does."""

import pytest
import sweep

pytestmark = pytest.mark.slow


def test_a_zero_bubble_pipeline_that_several_tensors_cross(tmp_path):
    assert sweep.beyond_limits(sweep.train("qwen3_moe pp zero_bubble tied uneven_chunks", tmp_path)) == {}


def test_layouts_in_which_the_compiler_gathers_the_figures_or_shards_the_sums(tmp_path):
    for case in ("qwen3 mp mode2 interleave no_flash shallow", "qwen3 shard shard_sums accumulate shallow"):
        assert sweep.beyond_limits(sweep.train(case, tmp_path)) == {}, case
