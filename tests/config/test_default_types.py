"""A section that is given in part keeps its default `type`. One that has no default is refused with the choices."""

from pathlib import Path

import pytest
import yaml

from mindtrain import registry
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import dump_recipe, load_recipe
from mindtrain.data.vision.processor import MllamaProcessor
from mindtrain.errors import InputError
from mindtrain.generation.pictures import Pictures
from mindtrain.training.job import prepare_job
from mindtrain.training.run_record import task_record

LOADER, TRANSFORM = "train_dataset.data_loader", "train_dataset.modal_to_text_transform"


def job_of(overrides, name="llama/tiny"):
    job = prepare_job(load_recipe(name, overrides), None, reads_inputs=False)
    job.problems.raise_any()
    return job


@pytest.mark.parametrize("where", ["file", "flag", "null"])
@pytest.mark.parametrize(
    ("section", "default"),
    [
        ("runner_wrapper", "MFTrainOneStepCell"),
        ("optimizer", "AdamW"),
        ("trainer", "CausalLanguageModelingTrainer"),
        ("processor", "TextProcessor"),
        ("train_dataset_task", "CausalLanguageModelDataset"),
        ("eval_dataset_task", "CausalLanguageModelDataset"),
    ],
)
def test_a_section_in_part_keeps_its_default_type(section, default, where):
    written = {"file": {section: {"size": 2}}, "flag": {}, "null": {section: {"type": None, "size": 2}}}[where]
    Path("part.yaml").write_text(yaml.safe_dump({"run_mode": "predict"} | written))
    flags = parse_overrides([f"--{section}.size", "2"] if where == "flag" else [])
    found = getattr(load_recipe("part.yaml", flags), section)
    assert (found.type, found.options) == (default, {"size": 2})


def test_a_job_takes_sections_in_part():
    parts = {"runner_wrapper": {"use_clip_grad": True}, "optimizer": {"eps": 1e-3}, "model.arch": {}}
    job = job_of(parts | {f"{LOADER}.handler.0.tokenizer": {"type": None, "pretrained_model_dir": "folder"}})
    assert registry.options("wrapper", job.recipe.runner_wrapper, "", ("parts",))["use_clip_grad"]
    assert job.choice.model_class.__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("key", [TRANSFORM, "processor"])
def test_nested_sections_keep_theirs(key):
    outer = {"type": "BaseXModalToTextProcessor"} if key == "processor" else {}
    job = job_of({key: outer | {"model_transform_template": {"max_num_images": 3}}}, "mllama/tiny")
    assert Pictures(job).processor.max_images == 3


@pytest.mark.parametrize("key", [TRANSFORM, "processor"])
def test_a_template_is_given_the_source_in_training_and_in_prediction(key, monkeypatch):
    class Sourced(MllamaProcessor):
        def __init__(self, source, **shared):
            super().__init__(**shared)
            self.vocab_size = source.model.vocab_size

    monkeypatch.setitem(registry.registered("template"), "Sourced", Sourced)
    outer = {"type": "BaseXModalToTextProcessor"} if key == "processor" else {}
    job = job_of({key: outer | {"model_transform_template": {"type": "Sourced"}}}, "mllama/tiny")
    assert Pictures(job).processor.vocab_size == 576
    if key == TRANSFORM:
        assert job.datasets["train_dataset"].loader.processor.vocab_size == 576


def test_the_shared_loader_of_a_mix_has_the_first_members_type():
    members = [{"data_loader": {"type": "HFDataLoader", "data_files": "a.json"}}]
    section = load_recipe("llama/tiny", {LOADER: {"path": "json"}, "train_dataset.mix": members}).train_dataset
    assert section.mix[0].loader_over(section.data_loader) == members[0]["data_loader"] | {"path": "json"}


def test_a_task_in_part_follows_from_the_model():
    overrides = {"model.arch.type": "LlamaRewardModel", "task.disable_dropout": False, f"{LOADER}.handler": []}
    Path("resolved.yaml").write_text(dump_recipe(load_recipe("llama/tiny", overrides)))
    job = job_of({}, "resolved.yaml")
    assert task_record(job) == {"type": "reward", "center_rewards_coefficient": 0.0, "disable_dropout": False}


@pytest.mark.parametrize(
    ("key", "given", "choices"),
    [
        ("lr_schedule", {"learning_rate": 0.1}, ["ConstantWarmUpLR", "CosineWithWarmUpLR"]),
        (LOADER, {"shuffle": False}, ["HFDataLoader", "MindDataset"]),
        (f"{LOADER}.handler.0", {"seq_length": 8}, ["PackingHandler", "take"]),
        ("callbacks.0", {"prefix": "run"}, ["CheckpointMonitor"]),
        ("eval_callbacks.0", {"keep_last": False}, ["ObsMonitor"]),
        ("metric", {"rules": "squad"}, ["EmF1Metric"]),
        ("task", {"beta": 0.2}, ["dpo", "simpo"]),
        ("model", {"model_config": {"vocab_size": 8}}, ["LlamaConfig", "Qwen3Config"]),
        (
            "runner_wrapper.scale_sense",
            {"loss_scale_value": 8},
            ["DynamicLossScaleUpdateCell", "FixedLossScaleUpdateCell"],
        ),
    ],
)
def test_with_no_default_the_error_names_the_key_and_the_choices(key, given, choices):
    with pytest.raises(InputError) as raised:
        job_of({key: given})
    about_type = [problem for problem in raised.value.problems if problem.startswith(key) and "type" in problem]
    assert len(about_type) == 1 and all(choice in about_type[0] for choice in choices)
