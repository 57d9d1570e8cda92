"""Reading, overriding and refusing recipes."""

import sys
from pathlib import Path

import mindspore as ms
import pytest

from mindtrain import registry
from mindtrain.config import files
from mindtrain.config.files import shipped_recipes
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import dump_recipe, load_recipe, with_overrides
from mindtrain.config.schema import Component
from mindtrain.errors import InputError
from mindtrain.parallel.layout import plan_layout
from mindtrain.training.job import prepare_job

RUNNABLE = [name for name in shipped_recipes() if not name.startswith("base/")]


def problems(overrides, name="qwen3_moe/tiny", devices=None):
    try:
        return "\n".join(prepare_job(load_recipe(name, overrides), devices, reads_inputs=False).problems.found)
    except InputError as error:
        return str(error)


def write(name, text):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("name", [name for name in RUNNABLE if "smollm2" not in name])
def test_every_shipped_recipe_is_sound(name):
    assert problems({"pretrained_model_dir": ""}, name) == ""


def test_every_shipped_file_loads_alone_or_as_a_base(monkeypatch):
    opened, open_text = set(), files.open_text
    monkeypatch.setattr(files, "open_text", lambda path: opened.add(path) or open_text(path))
    assert all(load_recipe(name).output_dir for name in RUNNABLE)
    assert opened == {path.resolve() for path in shipped_recipes().values()}


def test_later_bases_and_then_the_file_win():
    write("a.yaml", "base_config: quickstart\nseed: 1\noptimizer: {eps: 1e-6}\nrunner_config: {epochs: 7}")
    write("b.yaml", "seed: 2\nrunner_config: {batch_size: 9}")
    recipe = load_recipe(
        write("c.yaml", "base_config: [a.yaml, b.yaml]\nrunner_config: {sink_size: 3}\nload_checkpoint: None")
    )
    runner = recipe.runner_config
    assert (recipe.seed, runner.epochs, runner.batch_size, runner.sink_size, recipe.load_checkpoint) == (2, 7, 9, 3, "")
    assert recipe.optimizer.options == {"betas": [0.9, 0.95], "weight_decay": 0.01, "eps": 1e-6}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "bad.yaml, line 2: the key 'seed' is repeated"),
        ("context:\n\tmode: 0", "bad.yaml, line 2"),
        ("base_config: bad.yaml", "base_config forms a cycle"),
        ("- 1", "a recipe is a YAML mapping"),
        ("seed: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40)), "aliases expand"),
    ],
)
def test_bad_files_are_named(text, message):
    with pytest.raises(InputError, match=message):
        load_recipe(write("bad.yaml", text))


def test_an_override_leaves_the_callers_mapping_as_it_was():
    section = {"lora_rank": 2}
    assert load_recipe("qwen3/tiny", {"pet_config": section, "pet_config.lora_alpha": 3}).pet_config.lora_alpha == 3
    assert section == {"lora_rank": 2}


def test_flags_dotted_keys_and_options():
    words = "--device_target Ascend --callbacks.1.prefix 007 --epochs=3 --options do_eval=False use_parallel=True"
    words += " --optimizer.betas [0.5,0.6] --callbacks.2.type ObsMonitor"
    words += " --train_dataset.data_loader.handler.0.template alpaca"
    recipe = load_recipe("quickstart", parse_overrides([*words.split(), "--output_dir", "my run #2: 1e3"]))
    assert (recipe.context.device_target, recipe.runner_config.epochs, recipe.do_eval, recipe.use_parallel) == (
        "Ascend",
        3,
        False,
        True,
    )
    assert [recipe.callbacks[1].options["prefix"], recipe.callbacks[2].type, recipe.output_dir] == [
        "007",
        "ObsMonitor",
        "my run #2: 1e3",
    ]
    assert recipe.optimizer.options["betas"] == [0.5, 0.6]
    # The two dataset sections share their handlers through an anchor; an override changes only the one it names.
    templates = [
        part.data_loader.options["handler"][0]["template"] for part in (recipe.train_dataset, recipe.eval_dataset)
    ]
    assert templates == ["alpaca", "chat"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"runer_config.epochs": 1}, "runer_config: unknown key. Did you mean 'runner_config'?"),
        ({"optimizer.weight_decy": 1}, "optimizer.weight_decy: unknown key. Did you mean 'weight_decay'?"),
        (
            {"model.model_config.num_expert": 1},
            "model.model_config.num_expert: unknown key. Did you mean 'num_experts'?",
        ),
        ({"lr_schedule.type": "CosineWithWarmupLR"}, "Did you mean 'CosineWithWarmUpLR'?"),
        (
            {"train_dataset.data_loader.handler.1.pack_strategy": "x"},
            "handler.1.pack_strategy: should be 'pack', 'truncate' or 'best_fit'",
        ),
        ({"runner_config.batch_size": 0}, "runner_config.batch_size: should be greater than or equal to 1"),
        ({"runner_config.epochs": True}, "runner_config.epochs: should be a number"),
        (
            {"runner_wrapper.scale_sense": {"type": "DynamicLossScaleUpdateCell", "scale_window": 0}},
            "scale_window: should be",
        ),
        ({"callbacks.7.prefix": "x"}, "callbacks is a list of 2"),
        ({"context.max_device_memory": "58"}, "context.max_device_memory: should be a size such as '58GB'"),
        ({"parallel.parallel_mode": 3}, "parallel.parallel_mode: should be 0"),
        (
            {"parallel.dataset_strategy": [[2, 1]]},
            "parallel.dataset_strategy: it has 1 entries, but input_columns lists 5",
        ),
        ({"parallel.dataset_strategy": "full_batch"}, "dataset_strategy: full_batch means full_batch: True, but"),
        (
            {"parallel.dataset_strategy": "data_parallel", "parallel.full_batch": True},
            "parallel.dataset_strategy: data_parallel means full_batch: False, but that is True",
        ),
        ({"parallel.gradients_mean": True}, "parallel.gradients_mean"),
        ({"layer_scale": True}, "layer_scale: a learning rate for each layer is not supported"),
        (
            {"model.model_config.num_attention_heads": 6, "parallel_config.model_parallel": 4},
            "model_parallel: 4 does not divide num_attention_heads 6",
        ),
        ({"parallel_config.micro_batch_num": 1}, "parallel_config.micro_batch_num: 1 cannot fill 2 stages"),
        ({"parallel_config.data_parallel": 3}, "parallel_config: the job has 12 devices. MindSpore splits"),
        ({"parallel_config.expert_parallel": 3}, "parallel_config.expert_parallel: 3 does not divide"),
        ({"model.model_config.mlp_only_layers": [0, 1], "parallel_config.expert_parallel": 2}, "has no experts"),
        ({"model.model_config.offset": [1, 1]}, "model.model_config.offset"),
        ({"recompute_config.recompute": [1]}, "recompute_config.recompute: [1] does not fit the stages"),
    ],
)
def test_mistakes_name_their_key(overrides, message):
    assert message in problems(overrides)


def test_values_that_ask_for_nothing_are_accepted():
    inert = {
        "remote_save_url": "Fill in a bucket here.",
        "auto_tune": False,
        "filepath_prefix": "./tune",
        "profile_memory": True,
        "src_strategy_path_or_dir": "",
        "moe_config": {"expert_num": 1, "capacity_factor": 1.05},
        "runner_config.per_epoch_size": 2,
        "callbacks": [{"type": "CheckpointMointor"}, {"type": "ObsMonitor"}],
        "model.model_config.use_past": False,
        "model.model_config.use_seq_parallel": True,
        "context.graph_kernel_flags": "--opt_level=0",
    }
    assert problems(inert) == ""


def test_degrees_must_multiply_to_the_devices():
    assert "makes 4 device(s), but the job has 8" in problems({"parallel_config.pipeline_stage": 1}, devices=8)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_cpu_keeps_the_recipes_global_batch(workers):
    overrides = {"runner_config.batch_size": 3, "micro_batch_interleave_num": 2}
    on_cpu = plan_layout(load_recipe("qwen3/tiny", overrides | {"context.device_target": "CPU"}), workers)
    assert on_cpu.global_batch == plan_layout(load_recipe("qwen3/tiny", overrides), None).global_batch == 3 * 2 * 2 * 2
    assert (on_cpu.ranks, on_cpu.partitioned) == (workers, False)
    assert on_cpu.micro_rows <= 3 and on_cpu.shard_rows * workers >= 24


def test_the_resolved_recipe_loads_again_and_has_no_credentials():
    recipe = load_recipe("qwen3_moe/tiny")
    assert load_recipe(write("again.yaml", dump_recipe(recipe))) == recipe
    secrets = {
        "callbacks.0.access_key": "hunter2",
        "train_dataset.data_loader.data_files": "https://me:hunter2@example.com/a.json?signature=hunter2",
    }
    assert "hunter2" not in dump_recipe(load_recipe("quickstart", secrets))


@pytest.fixture
def imported():
    """Return a function that writes files into a folder, and imports it."""

    def imported(folder, **sources):
        for name, source in sources.items():
            (file := Path(folder, f"{name}.py")).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        registry.import_user_code(folder)

    yield imported
    registry.forget_user_code()


def schedule_source(name, top=1):
    decorator = f"from mindtrain.registry import register\n@register('schedule', '{name}')\n"
    return decorator + f"class Mine:\n    def __init__(self, top: float = {top}): self.top = top\n"


def top_of(name, **keys):
    return registry.build("schedule", Component(type=name, **keys), "lr_schedule", run_steps=1).top


def test_register_path_adds_classes_and_refuses_a_taken_name(imported):
    imported("fresh", json=schedule_source("Staircase"))
    first = registry.lookup("schedule", "Staircase", "")
    imported("fresh")
    assert top_of("Staircase", top="2") == 2.0 and registry.lookup("schedule", "Staircase", "") is first
    with pytest.raises(InputError, match="json.py.*'cosine' is already registered"):
        imported("taken", json=schedule_source("cosine"))
    assert registry.lookup("schedule", "cosine", "").__module__ == "mindtrain.training.optimizers.schedules"


@pytest.mark.parametrize("fault", ["1 / 0", "exit()"])
def test_a_folder_that_fails_leaves_nothing_and_imports_once_corrected(imported, monkeypatch, fault):
    """Its first file imports a library, which stays, and registers one of that library's classes, which must not."""
    Path("plugin/site").mkdir(parents=True)
    Path("plugin/site/a_library.py").write_text(schedule_source("Library"))
    monkeypatch.syspath_prepend(Path("plugin/site").resolve())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setitem(registry._classes, "schedule", dict(registry.registered("schedule")))
    monkeypatch.setattr(registry, "_registrars", {})
    path, known = sys.path[:], set(registry.registered("schedule"))
    first = "import a_library, parts.low, second\na_library.register('schedule', 'Alias')(a_library.Mine)\n"
    files = {"first": first, "parts/low": schedule_source("Low"), "second": schedule_source("Second")}
    with pytest.raises(InputError, match="importing .*third.py failed"):
        imported("plugin", **files, third=schedule_source("Third") + fault)
    assert (sys.path, registry.user_folders) == (path, {}) and not {"first", "parts", "third"} & set(sys.modules)
    assert set(registry.registered("schedule")) - known == {"Library"}
    imported("plugin", third=schedule_source("Third", 3) + "#" * len(fault))
    assert [top_of(name) for name in ("Alias", "Low", "Second", "Third")] == [1, 1, 1, 3]
    del sys.modules["a_library"]


def test_a_changed_or_copied_folder_takes_the_place_of_the_last(imported):
    imported("one", plugin="import parts.low", **{"parts/low": schedule_source("Low", 1)})
    imported("one", **{"parts/low": schedule_source("Low", 2)})
    assert top_of("Low") == 2
    imported("two", plugin=schedule_source("Low", 3))
    assert top_of("Low") == 3 and str(Path("one").resolve()) not in sys.path


@pytest.mark.parametrize("name", ["full_batch", "data_parallel"])
def test_a_named_dataset_strategy_means_what_it_does_in_mindspore(name):
    ms.set_auto_parallel_context(dataset_strategy=name)
    expected = ms.get_auto_parallel_context("full_batch")
    ms.reset_auto_parallel_context()
    recipe = load_recipe("qwen3/tiny", {"parallel.dataset_strategy": name, "parallel.full_batch": None})
    Path("resolved.yaml").write_text(dump_recipe(recipe))
    assert prepare_job(load_recipe("resolved.yaml"), None, reads_inputs=False).layout.full_batch == expected


def test_a_loaded_recipe_that_never_gave_full_batch_takes_a_named_dataset_strategy():
    recipe = with_overrides(load_recipe("qwen3/tiny", {"parallel.full_batch": None}), {"seed": 1})
    assert recipe.parallel.full_batch
    assert not with_overrides(recipe, {"parallel.dataset_strategy": "data_parallel"}).parallel.full_batch
