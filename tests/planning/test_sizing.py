"""Every sizing answer names its model and its card or machine, and is true of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import cpu_memory
import numpy as np
import pytest
import torch
import transformers
from helpers import on_virtual_cards, random_samples, save_recipe, small_recipe
from mindspore.mindrecord import FileWriter

from mindtrain import registry, runner
from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.parallel.cards import CardMemory, communication_groups
from mindtrain.parallel.layout import Layout
from mindtrain.planning import fit, host
from mindtrain.rehearsal import rehearse
from mindtrain.training.optimizers.muon import Muon

GIB = 1024
SAMPLES = random_samples([9, 16, 5, 12])
ON_ASCEND = {"context.device_target": "Ascend", "context.max_device_memory": "58GB"}
SIZES = dict(vocab_size=1000, hidden_size=4096, intermediate_size=16384, num_attention_heads=32, num_hidden_layers=8)
"""2.16 billion parameters. At 14 bytes each, and 4 more for a gradient, they fit a card of 64 GB but not of 32."""


def answer(capsys, command, recipe, *words):
    code = main([command, "--json", "--config", save_recipe(recipe), *words])
    return code, json.loads(capsys.readouterr().out)


def printed(capsys, command, recipe, *words):
    main([command, "--config", save_recipe(recipe), *words])
    return capsys.readouterr().out


def describe_model(folder="model", **sizes):
    """Write a config.json with no weights, and return how many parameters transformers gives it."""
    config = transformers.LlamaConfig(**SIZES | sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).num_parameters()


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for the compile, which test_rehearse.py covers, with a planned peak of 40 GiB on each stage."""

    def planned(job, chip, stages):
        lists = dict.fromkeys(("fused_kernels", "collectives", "host_reads", "paired_transfers"), {})
        lists |= dict.fromkeys(("host_operators", "slow_operators", "aicpu_operators"), [])
        others = {"operators": 1, "host_waits": 1, "offloaded_mib": None, "graph": "", **lists}
        ranks = [{"rank": stage, "stage": stage, "peak_memory_mib": 40 * GIB, **others} for stage in stages or [0]]
        return {"ranks": ranks, "estimated_step": None}

    monkeypatch.setattr(rehearse, "rehearse_and_estimate", planned)


@pytest.fixture
def machine(monkeypatch):
    def of(mib):
        monkeypatch.setattr(fit, "host_memory_mib", lambda: mib)
        monkeypatch.setattr(fit, "swap_mib", lambda: 0)

    return of


@pytest.mark.parametrize(
    ("degrees", "groups"),
    [
        ({}, 0),
        ({"dp": 8}, 1),
        ({"dp": 2, "mp": 4}, 3),  # all ranks, the tensor group, and the copies of a slice
        ({"dp": 2, "mp": 4, "ep": 8}, 3),  # the experts' group is all ranks again
        ({"dp": 2, "mp": 4, "pp": 4}, 7),  # a stage's ranks too, two neighbours, and the two ends
        ({"mp": 4, "pp": 2}, 5),  # all ranks, a stage's for the layers and for the compiler, a neighbour, and the ends
        ({"mp": 4, "pp": 2, "pp_chunks": 2, "pp_schedule": "zero_bubble_v"}, 4),  # both ends are on one stage
    ],
)
def test_a_ranks_communication_groups_are_counted(degrees, groups):
    assert communication_groups(Layout(8, 1, 1, **degrees)) == groups


@pytest.mark.parametrize(
    ("chip", "asked", "buffer", "cap"),
    [
        ("Ascend910B1", "58GB", "", 58 * GIB),
        ("Ascend910B1", "60GB", "", (64 - 3) * GIB - 512 - 3 * 400),
        ("910b4", "58GB", "", (32 - 3) * GIB - 512 - 3 * 400),
        ("Ascend910_9362", "20GB", "", 20 * GIB),
        ("Ascend910B1", None, "", (64 - 3) * GIB * 15 // 16),
        ("Ascend910B1", None, "1024", (64 - 3) * GIB - 512 - 3 * 2048),
    ],
)
def test_the_cap_is_the_smaller_of_the_recipes_and_the_cards(monkeypatch, chip, asked, buffer, cap):
    monkeypatch.setenv("HCCL_BUFFSIZE", buffer)
    recipe = load_recipe("llama/tiny", {"context.max_device_memory": asked})
    assert CardMemory.of(recipe, chip, Layout(2, 1, 1, dp=2, mp=4)).cap_mib == cap


@pytest.mark.parametrize(("optimizer", "groups"), [("AdamW", 1), ("Muon", 3), ("OwnMuon", 3)])
def test_an_optimisers_teams_take_buffers_whatever_it_is_called(monkeypatch, optimizer, groups):
    """On two servers, there is the world; and for Muon, a server's team and the group across the teams."""
    monkeypatch.setitem(registry.registered("optimizer"), "OwnMuon", type("OwnMuon", (Muon,), {}))
    recipe = load_recipe("llama/tiny", {"optimizer": {"type": optimizer}})
    layout = Layout(16, 1, 1, dp=16, partitioned=True)
    assert CardMemory.of(recipe, "Ascend910B1", layout).buffers_mib == groups * 2 * 200


@pytest.mark.parametrize("command", ["check", "plan", "rehearse"])
@pytest.mark.parametrize(("chip", "cap"), [("Ascend910B2", 58 * GIB), ("Ascend910B4", 29 * GIB - 512)])
def test_an_answer_names_its_model_and_card_and_follows_the_card(capsys, compiler, command, chip, cap):
    parameters = describe_model()
    recipe = small_recipe(".", SAMPLES, ON_ASCEND)
    code, report = answer(capsys, command, recipe, "--chip", chip)
    named = [report[key] for key in ("model_name", "model", "parameters", "chip", "memory_cap_mib")]
    assert named == ["model", "LlamaForCausalLM", parameters, chip, cap]
    assert (code, report["fits"]) == ((0, True) if chip == "Ascend910B2" else (1, False))
    assert all(chip in error and f"from model ({parameters:,}" in error for error in report["errors"])
    text = printed(capsys, command, recipe, "--chip", chip)
    assert text.startswith(f"Model: model: LlamaForCausalLM, {parameters:,} parameters\nDevice: {chip}, ")


def test_stages_that_a_rehearsal_leaves_out_must_fit_by_the_estimate(capsys, compiler):
    describe_model(num_hidden_layers=24)
    degrees = {"pipeline_stage": 2, "micro_batch_num": 2}
    uneven = {"use_parallel": True, "parallel_config": degrees, "model.model_config.offset": [-11, 11]}
    code, report = answer(capsys, "rehearse", small_recipe(".", SAMPLES, ON_ASCEND | uneven), "--stages", "0")
    assert (code, report["fits"]) == (1, False) and "stage 1 of LlamaForCausalLM" in report["errors"][0]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"hidden_size": 4096, "num_layers": 8}, "model"),
        ({"num_layers": 2}, "model, cut to 2 of its 8 layers"),
        ({"num_layers": 9}, "the recipe's own, which is not model (num_hidden_layers is 9, not 8)"),
        ({"intermediate_size": 64}, "the recipe's own, which is not model (intermediate_size is 64, not 16384)"),
        ({"type": "qwen3"}, "the recipe's own, which is not model (type is Qwen3Config, not LlamaConfig)"),
    ],
)
def test_a_model_that_the_recipe_has_changed_does_not_go_by_its_old_name(capsys, change, name):
    describe_model()
    changes = {f"model.model_config.{key}": value for key, value in change.items()}
    assert answer(capsys, "plan", small_recipe(".", SAMPLES, ON_ASCEND | changes))[1]["model_name"] == name


def test_check_has_no_errors_only_if_a_run_would_start(capsys):
    describe_model(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1)

    def verdict(overrides):
        recipe = small_recipe(".", SAMPLES, overrides)
        report = answer(capsys, "check", recipe)[1]
        assert ("No errors" in printed(capsys, "check", recipe)) == (not report["errors"] + report["needed_to_run"])
        return [[text.split(":")[0] for text in report[key]] for key in ("errors", "needed_to_run")]

    speed_up = "context.ascend_config.parallel_speed_up_json_path"
    assert verdict({}) == [[], []]
    assert verdict({"run_mode": "finetune"}) == [[], ["pretrained_model_dir"]]
    assert verdict(ON_ASCEND | {speed_up: "absent.json"}) == [[], [speed_up]]
    assert verdict({"profile": True, "profile_start_step": 9}) == [["profile_start_step"], []]
    assert verdict({"run_mode": "finetune", "model.model_config.vocab_size": 999})[0] == ["model.model_config"]


@pytest.mark.parametrize(
    "sizes",
    [
        {"model.model_config.hidden_size": 10**6, "model.model_config.intermediate_size": 10**6},
        {"model.model_config.seq_length": 10**6},
        {"runner_config.batch_size": 10**6},
    ],
)
def test_a_cpu_job_that_cannot_fit_is_refused_before_its_data_is_read(capsys, machine, sizes):
    machine(64 * GIB)
    recipe = small_recipe(".", SAMPLES, sizes)
    Path("data.jsonl").write_text("not JSON")
    with pytest.raises(InputError, match="does not fit this machine. LlamaForCausalLM") as refusal:
        runner.prepare(recipe, 1)
    code, report = answer(capsys, "check", recipe)
    assert (code, report["fits"], report["chip"], report["errors"]) == (2, False, "CPU", refusal.value.problems)
    assert len(report["errors"]) == 1 and not Path("output").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.model_config.seq_length", 10**7),
        ("runner_config.batch_size", 10**6),
    ],
)
def test_sizes_too_large_even_for_a_meta_model_are_refused_from_the_settings(machine, monkeypatch, key, value):
    machine(64 * GIB)
    monkeypatch.setattr(fit, "prepare_job", lambda *_, **__: pytest.fail("The model was built."))
    with pytest.raises(InputError, match=rf"does not fit this machine.*{key.split('.')[-1]} \({value:,}\)"):
        runner.prepare(load_recipe("quickstart", {key: value}), 1)


@pytest.mark.parametrize(("name", "measured_mib"), [("qwen3_tied", 4863), ("bloom", 3724), ("many_experts", 2755)])
def test_the_cpu_estimate_is_near_the_peaks_that_the_benchmark_measured(capsys, tmp_path, name, measured_mib):
    report = answer(capsys, "check", load_recipe(cpu_memory.write_recipe(name, tmp_path)))[1]
    assert report["estimated_memory"][0]["total_mib"] == pytest.approx(measured_mib, rel=0.25)
    assert report["least_memory_mib"] < measured_mib


def test_a_nodes_workers_share_its_memory(capsys, machine, monkeypatch):
    """100 million parameters take 1.1 GiB with Adam's moments, so 6 GiB holds one worker, and never eight."""
    machine(6 * GIB)
    sizes = {"model.model_config.vocab_size": 100_000, "model.model_config.hidden_size": 500}
    recipe = small_recipe(".", SAMPLES * 2, sizes | {"runner_config.batch_size": 8})
    assert answer(capsys, "check", recipe, "--devices", "8")[1]["fits"] is False
    assert answer(capsys, "check", recipe, "--devices", "8", "--local_worker_num", "1")[1]["fits"] is True
    monkeypatch.setenv("MS_SCHED_HOST", "another-node")
    assert runner.prepare(recipe, 8).layout.ranks == 8
    monkeypatch.setenv("MS_SCHED_HOST", "127.0.0.1")
    with pytest.raises(InputError, match="shared by 8 workers"):
        runner.prepare(recipe, 8)


def test_rows_whose_length_only_the_data_knows_are_not_taken_to_be_long(machine):
    """Four rows of an assumed 4,096 tokens would have 6 GiB of logits."""
    machine(4 * GIB)
    writer = FileWriter("rows.mindrecord")
    writer.add_schema({"input_ids": {"type": "int32", "shape": [-1]}})
    writer.write_raw_data([{"input_ids": np.arange(17, dtype=np.int32)}] * 4)
    writer.commit()
    keys = {"model.model_config.seq_length": None, "model.model_config.vocab_size": 100_000}
    keys |= {"train_dataset.data_loader": {"type": "MindDataset", "dataset_dir": "rows.mindrecord"}}
    assert runner.prepare(small_recipe(".", [], keys | {"runner_config.batch_size": 4}), 1).rows.seq_length == 16


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 3, "other/memory.max": 1}, 3),
        ("0::/outside/the/container", {"memory.max": 5}, 5),
        ("5:cpu:/c\n4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": 2, "memory/c/memory.limit_in_bytes": 1}, 2),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**33 - 1}, 16),
    ],
)
def test_the_lowest_limit_of_the_control_groups_holds(monkeypatch, membership, files, gib):
    for name, limit in files.items():
        (path := Path("groups", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit if limit == 'max' else limit * 2**30}\n")
    Path("membership").write_text(membership)
    monkeypatch.setattr(host, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(host, "_CGROUPS", Path("groups"))
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * 2**30))
    assert host.host_memory_mib() == gib * GIB


def test_a_run_is_refused_by_a_card_that_cannot_hold_its_state(monkeypatch):
    describe_model()
    recipe = small_recipe(".", SAMPLES, ON_ASCEND)
    monkeypatch.setattr(runner, "device_problems", lambda context: [])
    monkeypatch.setattr(runner, "known_chip", lambda: "Ascend910B1")
    assert runner.prepare(recipe, 1).samplers
    monkeypatch.setattr(runner, "known_chip", lambda: "Ascend910B4")
    with pytest.raises(InputError, match="of an Ascend910B4.*mindtrain plan"):
        runner.prepare(recipe, 1)


def test_a_cap_above_the_cards_memory_is_lowered_to_what_check_says():
    script = (
        "import logging, mindspore; from mindtrain.config.recipe import load_recipe\n"
        "from mindtrain.parallel.device import start_device; from mindtrain.parallel.layout import Layout\n"
        "logging.basicConfig(level='INFO'); start_device(load_recipe('llama/tiny'), Layout(1, 1, 1))\n"
        "print(mindspore.mint.add(mindspore.Tensor([2.0]), 3).asnumpy())"
    )
    finished = on_virtual_cards("-c", script, options=["--chip", "Ascend910B4"])
    assert "[5.]" in finished.stdout and f"capped at {29 * GIB - 512:,} MiB" in finished.stderr, finished.stderr[-2000:]
