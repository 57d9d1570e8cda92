"""The planner's arithmetic, against what the compiler planned and `rehearse` simulated for the benchmarks' jobs."""

import memory_estimate
import pytest
import step_estimate

from mindtrain.config.recipe import load_recipe, with_overrides
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.planning import candidates
from mindtrain.planning.memory import estimate_memory
from mindtrain.planning.search import Search, without_layout
from mindtrain.training.job import prepare_job


def search_for(job):
    one_row = prepare_job(with_overrides(job.recipe, without_layout(job.recipe)), 1, reads_inputs=False)
    return Search(one_row, job.layout.global_batch, DEFAULT_CHIP)


@pytest.mark.parametrize(("name", "planned_mib"), [("sharded_sums", 9173), ("context", 10725), ("selective", 12798)])
def test_the_memory_estimate_is_near_the_compilers_plan(name, planned_mib):
    recipe, stage, written = memory_estimate.JOBS[name]
    job = memory_estimate.job_of(recipe, written, "output")
    assert estimate_memory(job)[stage].total_mib == pytest.approx(planned_mib, rel=0.05)


@pytest.mark.parametrize(
    ("recipe", "planned_mib"), [("mixtral/finetune_8x7b", 62681), ("qwen3_moe/finetune_30b_a3b", 51638)]
)
def test_whole_experts_in_an_interleaved_pipeline_are_near_the_compilers_plan(recipe, planned_mib):
    recipe = load_recipe(recipe, {"pretrained_model_dir": "", "recompute_config": {}})
    first_stage = estimate_memory(prepare_job(recipe, None, reads_inputs=False))[0]
    assert first_stage.total_mib == pytest.approx(planned_mib, rel=0.05)


@pytest.mark.parametrize(("name", "simulated_ms"), [("sharded_sums", 502), ("fused", 268), ("context", 109)])
def test_the_step_time_is_near_the_simulations(name, simulated_ms):
    job = memory_estimate.job_of(*step_estimate.JOBS[name], "output")
    shards_sums = job.recipe.parallel.parallel_optimizer_config.gradient_accumulation_shard
    assert 1e3 * search_for(job).plan_for(job.layout, shards_sums).seconds == pytest.approx(simulated_ms, rel=0.06)


def test_the_ranking_is_that_of_balancing_every_layout():
    search = search_for(memory_estimate.job_of("qwen3/finetune_8b", "layers=8 accumulate=4", "output"))
    quickest = {}
    for layout in candidates.layouts(search.job, search.global_batch, 4):
        for shards_sums in {False, layout.sharded_optimizer and layout.micro_batches > 1}:
            if plan := search.plan_for(layout, shards_sums):
                degrees = layout.cp, layout.mp, layout.pp
                quickest[degrees] = min(plan.seconds, quickest.get(degrees, plan.seconds))
    assert len(quickest) == 10
    assert [plan.seconds for plan in search.ranked(4)] == sorted(quickest.values())
