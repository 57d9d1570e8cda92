"""One run reports all that is wrong with a recipe, and suggests only what was likely meant."""

import json

import pytest

from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError, suggestion

SETTINGS, LOADER = "model.model_config", "train_dataset.data_loader"
FAULTS = {
    "sede": 1,
    "context.max_device_memory": "lots",
    "optimizer.epz": 1,
    f"{SETTINGS}.colour": "red",
    f"{SETTINGS}.offset": "[5, 5]",
    f"{LOADER}.shufle": True,
    f"{LOADER}.handler.0.tempo": 3,
}


def flags_of(overrides):
    return ["--config=llama/tiny", *(f"--{key}={value}" for key, value in overrides.items())]


def keys_in(problems):
    return sorted(problem.removeprefix("error: ").partition(":")[0] for problem in problems)


def checked(capsys, overrides):
    assert main(["check", "--json", *flags_of(overrides)]) == 2
    return json.loads(capsys.readouterr().out)


def test_check_reports_the_sections_the_model_the_layout_and_the_files_together(capsys):
    report = checked(capsys, FAULTS | {f"{LOADER}.data_files": "absent.json"})
    assert keys_in(report["errors"]) == sorted([*FAULTS, f"{LOADER}.data_files"])


def test_a_run_reports_them_together_too(capsys):
    assert main(["run", *flags_of(FAULTS)]) == 2
    assert keys_in(capsys.readouterr().err.splitlines()) == sorted(FAULTS)


@pytest.mark.parametrize(
    "fault",
    [
        {"parallel_config.data_parallel": "two"},
        {"run_mode": "predcit"},
        {"lr_schedule": 3},
        {f"{SETTINGS}.hidden_size": -1},
        {f"{SETTINGS}.pet_config.lora_b_init": "normal"},
    ],
)
def test_taking_a_faulty_key_out_adds_no_problem_and_no_figure(capsys, fault):
    report = checked(capsys, fault | {"devices": 8})
    assert len(report["errors"]) == 1 and report["fits"] is None


@pytest.mark.parametrize(
    ("typed", "known", "meant"),
    [
        ("profile_strat_step", ["profile_start_step", "profile_stop_step"], "profile_start_step"),
        ("accumulation_steps", ["gradient_accumulation_steps"], "gradient_accumulation_steps"),
        ("llamaconfig", ["LlamaConfig"], "LlamaConfig"),
        ("min_new_tokens", ["max_new_tokens"], None),
        ("eod_token_id", ["eos_token_id"], None),
        ("eval_dataset_task", ["train_dataset_task"], None),
        ("use_ring_attention", ["use_flash_attention"], None),
        ("select_comm_recompute", ["select_recompute"], None),
        ("Qwen4Config", ["Qwen3Config"], None),
    ],
)
def test_only_a_slip_gets_a_suggestion(typed, known, meant):
    assert suggestion(typed, known) == (f"Did you mean '{meant}'?" if meant else f"Known: {', '.join(known)}.")


def test_a_key_of_another_kind_is_not_suggested():
    with pytest.raises(InputError, match="Did you mean 'profile'"):
        load_recipe("quickstart", {"profiles": True})
    with pytest.raises(InputError, match=r"^profiles: unknown key\.$"):
        load_recipe("quickstart", {"profiles": {"level": 1}})
