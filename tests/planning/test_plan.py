"""`mindtrain plan`, and the counts that the benchmarks rest on."""

import json
from types import SimpleNamespace

import pytest

from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.planning.memory import estimate_memory
from mindtrain.rehearsal.cost import count_graph
from mindtrain.rehearsal.graph import Operation, TensorType
from mindtrain.training.job import prepare_job

FULL_SIZE = ["--pretrained_model_dir", ""]
EVALUATES = ["--do_eval", "True", "--train_dataset.validation_split", "0.1"]
SIX_ROWS = ["--use_parallel", "False", "--runner_config.batch_size", "6"]


def plan(capsys, recipe, devices, *words):
    code = main(["plan", "--json", "--config", recipe, "--devices", str(devices), *words])
    return code, json.loads(capsys.readouterr().out)


def planned_job(report):
    job = prepare_job(load_recipe(report["recipe"]), report["devices"], reads_inputs=False)
    job.problems.raise_any()
    return job


@pytest.mark.parametrize(
    "recipe, devices, global_batch, words",
    [
        ("qwen3_moe/finetune_30b_a3b", 32, 32, ["--model.model_config.num_hidden_layers", "24"]),
        ("llama/finetune_llama2_7b", 8, 256, ["--context.max_device_memory", "30GB"]),
        ("bloom/reward_7b", 8, 4, ["--context.max_device_memory", "22GB"]),
        (
            "llama/finetune_8b",
            4,
            16,
            ["--parallel_config.model_parallel", "5", "--model.model_config.num_hidden_layers", "20"],
        ),
        ("llama/finetune_8b", 3, 6, ["--model.model_config.num_hidden_layers", "2", *SIX_ROWS]),
    ],
)
def test_the_written_recipe_keeps_the_global_batch_and_checks_as_planned(capsys, recipe, devices, global_batch, words):
    code, report = plan(capsys, recipe, devices, *FULL_SIZE, *words)
    best, job = report["plans"][0], planned_job(report)
    assert code == 0 and (job.layout.ranks, job.layout.global_batch) == (devices, global_batch)
    stages = [[place for place in job.meta_model.plan.layers() if place.stage == n] for n in range(job.layout.pp)]
    assert str(job.layout) == best["layout"] and list(map(len, stages)) == best["layers"]
    assert [sum(place.is_recomputed for place in stage) for stage in stages] == best["recomputed"]
    assert [sum(place.is_selective for place in stage) for stage in stages] == best["selectively_recomputed"]
    peak = max(stage.total_mib for stage in estimate_memory(job))
    assert peak == pytest.approx(best["estimated_peak_mib"], rel=0.05) and peak <= report["memory_cap_mib"]
    seconds = [each["estimated_step_seconds"] for each in report["plans"]]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    "recipe",
    [
        "qwen3/finetune_8b",
        "llama/finetune_llama2_7b",
        "bloom/reward_7b",
        "pangu_alpha/pretrain_13b",
    ],
)
def test_a_full_size_recipe_has_the_layout_that_is_ranked_first(capsys, recipe):
    """Mllama is left out for time: its layers differ, so its whole model is built for each split."""

    def choices(job):
        sums = job.recipe.parallel.parallel_optimizer_config.gradient_accumulation_shard
        layout = job.layout
        return str(layout), layout.sharded_optimizer, layout.sequence_parallel, sums, job.meta_model.plan.layers()

    shipped = prepare_job(load_recipe(recipe, {"pretrained_model_dir": ""}), None, reads_inputs=False)
    _, report = plan(capsys, recipe, shipped.layout.ranks, *FULL_SIZE, "--top", "1")
    assert choices(planned_job(report)) == choices(shipped)


def test_the_moe_recipe_has_the_degrees_that_are_ranked_first(capsys):
    """It recomputes less than `plan` would, since its rehearsal shows that it needs less room to spare."""
    recipe = "qwen3_moe/finetune_30b_a3b"
    shipped = prepare_job(load_recipe(recipe, {"pretrained_model_dir": ""}), None, reads_inputs=False)
    _, report = plan(capsys, recipe, shipped.layout.ranks, *FULL_SIZE, "--top", "1")
    assert str(planned_job(report).layout) == str(shipped.layout)


def test_a_large_head_takes_layers_off_the_last_stage(capsys):
    """At this width the head does the work of three layers. A job that evaluates is not interleaved."""
    sizes = ["--model.model_config.num_hidden_layers", "13", *EVALUATES]
    _, report = plan(capsys, "qwen3/finetune_8b", 4, *FULL_SIZE, *sizes, "--top", "20")
    assert [each["layers"] for each in report["plans"] if len(each["layers"]) == 4] == [[4, 4, 4, 1]]


def test_when_nothing_fits_it_names_the_smallest_cluster_that_does(capsys):
    """8.2 billion parameters at 14 bytes are 107 GiB, which two cards of 58 cannot hold beside their gradients."""
    code, report = plan(capsys, "qwen3/finetune_8b", 2, *FULL_SIZE)
    assert (code, report["fits"], report["smallest_devices"], report["recipe"]) == (1, False, 4, None)
    assert "The smallest cluster that fits has 4" in report["errors"][0]


def test_a_model_is_not_split_over_a_number_of_devices_that_mindspore_refuses(capsys):
    code, report = plan(capsys, "qwen3/finetune_8b", 12, *FULL_SIZE)
    assert (code, report["smallest_devices"]) == (1, 4) and "or a multiple of 8" in report["errors"][0]


def test_a_plan_is_confirmed_by_the_compiler_and_its_recipe_runs(capsys):
    code, report = plan(capsys, "llama/tiny", 1, "--rehearse")
    assert code == 0 and report["plans"][0]["peak_memory_mib"] > 0
    assert main(["run", "--config", report["recipe"], "--device_target", "CPU"]) == 0


@pytest.mark.parametrize(
    "name, left, right, result, billions",
    [
        ("MatMul", (2000, 3000), (5000, 3000), (2000, 5000), 2 * 3 * 5),
        ("BatchMatMul", (7, 3000, 2000), (7, 3000, 5000), (7, 2000, 5000), 7 * 2 * 3 * 5),
        ("GroupedMatmul", (2000, 3000), (7, 3000, 5000), (2000, 5000), 2 * 3 * 5),
        ("GroupedMatmul", (3000, 2000), (2000, 5000), (7, 3000, 5000), 2 * 3 * 5),
    ],
)
def test_matmul_work_is_two_operations_for_each_multiplication(name, left, right, result, billions):
    given = [TensorType("bfloat16", shape) for shape in (left, right)]
    operation = Operation(name, {}, (TensorType("bfloat16", result),))
    graph = SimpleNamespace(
        typed_operations=lambda: [(operation, [[each] for each in given] if "Grouped" in name else given)]
    )
    assert count_graph(graph)["matmul_tflop"] == pytest.approx(2 * billions / 1000)
