"""Where a pipeline's layers go under each schedule, what it refuses, and how many micro-batches it keeps."""

import pytest

from mindtrain.config.parallelism import Recompute
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.pipeline import PipelinePlan
from mindtrain.planning.in_flight import fullest_moments
from mindtrain.training.job import prepare_job

V = "zero_bubble_v"
CHUNKS, OFFSET = "model.model_config.pp_interleave_num", "model.model_config.offset"
SWITCH, SCHEDULER = (f"parallel.pipeline_config.pipeline_{key}" for key in ("interleave", "scheduler"))
SHARDED_SUMS = "parallel.parallel_optimizer_config.gradient_accumulation_shard"
REGATHER = "recompute_config.parallel_optimizer_comm_recompute"
FIVE_LAYERS = {"model.model_config.num_hidden_layers": 5, "parallel_config.micro_batch_num": 4}
UNEVEN = {CHUNKS: 2, OFFSET: [[0, 0], [0, 1]], "recompute_config.recompute": [[1, 0], [0, 2]]}


def job_with(overrides):
    job = prepare_job(load_recipe("qwen3/tiny", FIVE_LAYERS | overrides), None, reads_inputs=False)
    job.problems.raise_any()
    return job


@pytest.mark.parametrize(
    ("layers", "stages", "offset", "counts"),
    [(5, 2, 0, (3, 2)), (10, 4, 0, (2, 3, 3, 2)), (5, 2, [0, 1], (2, 3)), (8, 2, 1, (5, 3)), (8, 1, [1, -1], (8,))],
)
def test_layers_are_shared_out(layers, stages, offset, counts):
    assert PipelinePlan.of(layers, stages, offset, Recompute()).stage_sizes == counts


@pytest.mark.parametrize(
    ("schedule", "layers", "offset", "recompute", "stages", "recomputed"),
    [
        # These four are what MindFormers 1.9's LayerSetting gives.
        ("1f1b", 9, [[0, 1], [1, -1]], [[1, 2], [0, 1]], "001110001", "101100001"),
        (V, 9, [[0, 1], [1, -1]], [[1, 2], [0, 1]], "001111000", "101101000"),
        ("1f1b", 8, [1, -1], False, "00010001", "00000000"),
        ("1f1b", 8, 0, [3, 1], "00110011", "11101000"),
        # It refuses layers that are left over. Here they go to the chunks before the last.
        ("1f1b", 6, 0, False, "011001", "000000"),
        (V, 6, 0, [2, 1], "011110", "110001"),
    ],
)
def test_chunks_take_turns_on_the_stages(schedule, layers, offset, recompute, stages, recomputed):
    places = PipelinePlan.of(layers, 2, offset, Recompute(recompute=recompute), 2, schedule).layers()
    assert "".join(str(place.stage) for place in places) == stages
    assert "".join(str(int(place.is_recomputed)) for place in places) == recomputed


@pytest.mark.parametrize(
    ("overrides", "chunks", "schedule"),
    [
        ({CHUNKS: 2}, 2, "1f1b"),
        ({SWITCH: True}, 1, "1f1b"),
        ({SCHEDULER: V}, 2, V),
        ({SCHEDULER: V, "parallel_config.pipeline_stage": 1, **UNEVEN, "recompute_config.recompute": True}, 1, "1f1b"),
        ({SCHEDULER: V, "context.device_target": "CPU", **UNEVEN}, 1, "1f1b"),
    ],
)
def test_either_key_interleaves_a_pipeline_and_nothing_else(overrides, chunks, schedule):
    layout = job_with(overrides).layout
    assert (layout.pp_chunks, layout.pp_schedule) == (chunks, schedule)


@pytest.mark.parametrize("mode", ["eval", "predict"])
def test_a_job_that_does_not_train_gives_each_stage_its_layers_in_one_run(mode):
    job = job_with({SCHEDULER: V, "run_mode": mode, "parallel_config.micro_batch_num": 2, **UNEVEN})
    assert [place.stage for _, place in job.meta_model.places()] == [0, 0, 0, 1, 1, 1, 1, 1]
    assert (job.layout.pp_chunks, job.layout.loss_stage) == (1, 1)


@pytest.mark.parametrize(("schedule", "copies"), [("1f1b", 1), (V, 0)])
def test_a_tied_table_is_copied_only_to_another_stage(schedule, copies):
    model = job_with({CHUNKS: 2, SCHEDULER: schedule, "model.model_config.tie_word_embeddings": True}).meta_model
    assert len(model.tied_across_stages()) == copies


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        ({CHUNKS: 2, SWITCH: False}, SWITCH, "pp_interleave_num 2 asks"),
        ({SCHEDULER: V, SWITCH: False}, SWITCH, "pipeline_scheduler zero_bubble_v asks"),
        ({SCHEDULER: V, CHUNKS: 3}, CHUNKS, "each stage 2 chunks"),
        ({SCHEDULER: V, "parallel_config.micro_batch_num": 3}, "parallel_config.micro_batch_num", "twice"),
        ({SCHEDULER: "gpipe"}, SCHEDULER, "pp_interleave_num of 2 or more"),
        ({SCHEDULER: V, SHARDED_SUMS: True}, SHARDED_SUMS, "Set it to False, or use 1f1b"),
        ({SCHEDULER: V, **UNEVEN, REGATHER: True}, REGATHER, "Set it to False, or use 1f1b"),
        ({CHUNKS: 2, "micro_batch_interleave_num": 2}, "micro_batch_interleave_num", "raise micro_batch_num"),
        ({CHUNKS: 3}, CHUNKS, "5 layer(s) cannot fill 3 chunks on each of 2 stages"),
        ({CHUNKS: 0}, CHUNKS, "greater than or equal to 1"),
        ({CHUNKS: 2, OFFSET: [0, 1]}, OFFSET, "Write 2 lists, with a number for each stage, that add up to 1"),
        ({CHUNKS: 2, OFFSET: [[0, 0], [1]]}, OFFSET, "[[1, 1], [2]]"),
        ({CHUNKS: 2, OFFSET: [[-1, 1], [1, 0]]}, OFFSET, "at least one each"),
        ({OFFSET: [[0, 0], [0, 1]]}, OFFSET, "pp_interleave_num"),
        (UNEVEN | {"recompute_config.recompute": [[2, 0], [0, 0]]}, "recompute_config.recompute", "[[1, 1], [1, 2]]"),
        (UNEVEN | {"recompute_config.recompute": [3, 0]}, "recompute_config.recompute", "[[1, 1], [1, 2]]"),
        (UNEVEN | {"recompute_config.recompute": [1, 1, 1]}, "recompute_config.recompute", "[[1, 1], [1, 2]]"),
    ],
)
def test_a_schedule_that_cannot_be_kept_gets_one_error(overrides, key, words):
    with pytest.raises(InputError) as raised:
        job_with(overrides)
    (problem,) = raised.value.problems
    assert problem.startswith(f"{key}: ") and words in problem


@pytest.mark.parametrize(
    ("schedule", "chunks", "micro_batches", "most"),
    [
        ("1f1b", 1, 16, [4, 3, 2, 1]),
        ("1f1b", 2, 16, [11, 9, 7, 5]),  # MindSpore warms up for (chunks - 1) x stages, and 2 for each later stage
        ("1f1b", 2, 6, [12, 11, 9, 7]),  # and for the micro-batches that the stages do not divide
        ("gpipe", 2, 16, [32, 32, 32, 32]),
        (V, 2, 16, [8, 8, 8, 8]),  # as much as a plain pipeline's first stage, which is the schedule's own claim
    ],
)
def test_the_chunks_in_flight_follow_the_schedule(schedule, chunks, micro_batches, most):
    layout = Layout(micro_batches, micro_batches, 1, pp=4, pp_chunks=chunks, pp_schedule=schedule)
    assert [max(sum(moment.in_flight) for moment in fullest_moments(layout, stage)) for stage in range(4)] == most
