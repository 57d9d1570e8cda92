"""MindFormers' keys outside the model: each takes effect, is refused by name, or is listed as having none."""

import logging
import math
from pathlib import Path

import numpy as np
import pytest
import yaml

from mindtrain import hub, registry
from mindtrain.config.generation import GenerationKeys
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import dump_recipe, load_recipe
from mindtrain.config.schema import Component
from mindtrain.errors import InputError
from mindtrain.generation.sampling import probabilities
from mindtrain.models.selection import choose_model
from mindtrain.parallel.layout import plan_layout
from mindtrain.training.job import prepare_job

SETTINGS = "model.model_config"
PANGU = {
    "type": "PanguAlphaConfig", "batch_size": 1, "seq_length": 16, "vocab_size": 50, "hidden_size": 8,
    "ffn_hidden_size": 24, "num_layers": 2, "num_heads": 2, "eod_token_id": 6, "embedding_dropout_prob": 0.2,
    "hidden_dropout_rate": 0.2, "attention_dropout_rate": 0.2, "use_moe": False, "expert_num": 1,
}  # fmt: skip


def written(base="llama/tiny", flags=(), **keys):
    Path("recipe.yaml").write_text(yaml.safe_dump({"base_config": base, **keys}))
    return load_recipe("recipe.yaml", parse_overrides(flags))


def problems(overrides, name="llama/tiny"):
    try:
        return "\n".join(prepare_job(load_recipe(name, overrides), None, reads_inputs=False).problems.found)
    except InputError as error:
        return str(error)


def test_keys_that_only_tune_mindformers_are_accepted():
    tuning = {
        "print_separate_loss": True,
        "monitor_config": {"monitor_on": True, "check_for_global_norm": False},
        "context.affinity_cpu_list": "None",
        "context.jit_config.infer_boost": "on",
        "parallel.auto_pipeline": False,
        "parallel_config.optimizer_shard": True,
        "recompute_config.select_comm_recompute": {".*norm": [1, 0]},
        "runner_wrapper.enable_check_overflow": False,
        "runner_wrapper.scale_sense": {"type": "DynamicLossScaleUpdateCell", "scale_factor": 1},
        "callbacks": [{"type": "SummaryMonitor", "keep_default_action": True}, {"type": "TrainingStateMonitor"}],
        "trainer.type": "MultiModalToTextGenerationTrainer",
        "generation_config": {"num_beams": 1, "pad_token_id": 0},
        f"{SETTINGS}.auto_register": "their_file.LlamaConfig",
        "model.arch": {"type": "LlamaForCausalLM", "auto_register": "their_file.LlamaForCausalLM"},
    }
    assert problems(tuning) == ""


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pet_config.freeze_exclude", ["*norm*"]),
        (f"{SETTINGS}.num_beams", 4),
        ("generation_config.min_new_tokens", 5),
        ("monitor_config", {"check_for_global_norm": True}),
        ("optimizer.amsgrad", True),
    ],
)
def test_a_key_that_asks_for_what_is_lacking_is_refused_by_name(key, value):
    (problem,) = problems({key: value}).splitlines()
    assert problem.startswith(f"{key}: ") and problem.endswith("is not supported in this release.")


def test_auto_register_imports_nothing():
    Path("theirs.py").write_text("open('imported', 'w')")
    problem = problems({"model.arch": {"type": "Theirs", "auto_register": "theirs.Theirs"}})
    assert "unknown model type 'Theirs'" in problem and "register_path" in problem and not Path("imported").exists()


def test_generation_keys_are_laid_over_the_model_and_flags_over_both():
    keys = {"model": {"model_config": {"max_decode_length": 9, "max_length": 12, "top_k": 3}}, "input_data": "Hello"}
    recipe = written(flags=["--do_sample=False"], generation_config={"top_k": 7, "do_sample": True}, **keys)
    config = choose_model(recipe).config
    assert (config.max_decode_length, config.top_k, config.do_sample, recipe.predict_data) == (12, 7, False, ["Hello"])


def test_a_top_p_of_zero_keeps_the_likeliest_token():
    assert probabilities(np.array([1.0, 3.0, 2.0]), GenerationKeys(top_p=0)).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("patterns", "layers"),
    [({"mul": [2, 0], "silu": [1, 1]}, [2, 1]), ({"mul": [1, 0], "silu": True}, True), ({"mul": False}, False)],
)
def test_a_layer_that_any_pattern_covers_is_recomputed_selectively(patterns, layers):
    assert written(recompute_config={"select_recompute": patterns}).recompute_config.select_recompute == layers


def test_manual_parallel_splits_the_model_for_prediction():
    recipe = written(run_mode="predict", parallel={"parallel_mode": "MANUAL_PARALLEL"})
    layout = plan_layout(recipe, 8)
    assert (layout.mp, layout.pp, layout.partitioned) == (2, 2, True)


def test_what_runs_in_another_way_is_said_once_and_survives_a_dump(caplog):
    pipeline = {"pipeline_config": {"pipeline_scheduler": "seqpipe", "pipeline_interleave": True}}
    recipe = written(parallel=pipeline, model={"model_config": {"is_dynamic": True}}, train_precision_sync=True)
    Path("again.yaml").write_text(dump_recipe(recipe))
    with caplog.at_level(logging.WARNING, "mindtrain"):
        job = prepare_job(load_recipe("again.yaml"), None)
    assert (job.problems.found, job.layout.pp_schedule, job.recipe.context.deterministic) == ((), "1f1b", True)
    assert (caplog.text.count("shapes stay static"), caplog.text.count("seqpipe runs as 1f1b")) == (1, 1)


@pytest.mark.parametrize("keys", [{"decay_steps": 2}, {"decay_ratio": 0.5}])
def test_a_cosine_drops_to_its_end_at_decay_steps(keys):
    section = Component(type="cosine", learning_rate=1.0, lr_end=0.1, **keys)
    rates = registry.build("schedule", section, "lr_schedule", run_steps=4)(np.arange(4))
    assert rates == pytest.approx([1, 0.1 + 0.9 * (1 + math.sqrt(0.5)) / 2, 0.1, 0.1])


def test_a_key_may_be_repeated_with_the_same_value():
    Path("twice.yaml").write_text("base_config: quickstart\npeak_tflops: 1.0e+02\npeak_tflops: 100.0")
    assert load_recipe("twice.yaml").peak_tflops == 100


def pangu(**changes):
    section = {"data_loader": {"type": "MindDataset", "dataset_dir": "rows"}}
    datasets = {"train_dataset": section | {"eod_reset": True}, "eval_dataset": section | {"eod_reset": False}}
    return datasets | {SETTINGS: PANGU | changes, "runner_config.batch_size": 4}


def test_pangu_alpha_under_mindformers_names():
    job = prepare_job(load_recipe("pangu_alpha/tiny", pangu()), None, reads_inputs=False)
    config, recipe = job.choice.config, job.recipe
    assert (job.problems.found, config.width, config.dropout_rate) == ((), 24, 0.2)
    assert (recipe.runner_config.batch_size, recipe.predict_batch_size, recipe.train_dataset.eod_id) == (4, 1, 6)
    assert [dataset.shape.max_documents > 1 for dataset in job.datasets.values()] == [True, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ffn_hidden_size": 20}, "ffn_hidden_size 20 should be a multiple of hidden_size 8"),
        ({"expand_ratio": 4}, "ffn_hidden_size 24 is not expand_ratio 4"),
        ({"attention_dropout_rate": None}, "there is one rate for all"),
        ({"use_moe": True}, "use_moe: PanGu-alpha with experts is not supported"),
    ],
)
def test_what_pangu_alpha_cannot_compute_is_refused(changes, message):
    assert message in problems(pangu(**changes), "pangu_alpha/tiny")


@pytest.mark.parametrize("name", ["llama2_7b", "bloom_7.1b", "pangualpha_2_6b", "mindspore/glm4_9b"])
def test_a_name_in_mindformers_store_is_never_asked_of_the_hub(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("The hub was asked."))
    job = prepare_job(load_recipe("llama/tiny", {f"{SETTINGS}.checkpoint_name_or_path": name}), None)
    assert "MindFormers downloads" in job.missing_weights[0] and "--load_checkpoint" in job.missing_weights[0]
    assert hub.is_hub_name("gpt2") and hub.is_hub_name("someone/llama2_7b")
