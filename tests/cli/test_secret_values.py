"""A mistake on the command line is pointed at, and the value that was typed there is never repeated."""

import shlex
import traceback

import pytest

from mindtrain.cli import main
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError, without_url_secrets
from mindtrain.restarts import RESUME_VARIABLE

SECRET = "hunter2"
RUN = "run --config quickstart"
LOADER = "train_dataset.data_loader"
PREPARE = "prepare corpus in.txt --output out --tokenizer t"
MISTAKES = {
    f"{RUN} hunter2": "word 2 after --config",
    f"{RUN} hf_token=hunter2": "'hf_token=...'",
    f"{RUN} hunter2==": "word 2 after --config",
    f"{RUN} -phunter2": "word 2 after --config",
    "run hunter2 --config quickstart": "word 1 after the command",
    f"{RUN} --virtual hunter2": "word 1 after --virtual",
    f"{RUN} --virtual=hunter2": "argument --virtual: ignored explicit argument",
    f"{RUN} --seed 1 hunter2": "--seed takes one value, but has 2",
    f"{RUN} '--hf_token hunter2'": "--hf_token...: a key and its value are two words",
    f"{RUN} --hf_token:hunter2 1": "--hf_token...: a key and its value are two words",
    f"{RUN} --hf_tokn hunter2": "hf_tokn: unknown key",
    f"{RUN} --options hf_tokn=hunter2": "hf_tokn: unknown key",
    f"{RUN} --options seed=1 hunter2": "word 2 after it",
    f"{RUN} --options seed=1 hunter2==": "word 2 after it",
    f"{RUN} --options Ahunter2=": "word 1 after it",
    f"{RUN} --options 'token hunter2=x'": "word 1 after it",
    f"{RUN} --{LOADER}.storage_options '{{key: hunter2]'": "at character 14 of 14",
    f"{RUN} --{LOADER}.storage_options '[*hunter2]'": f"--{LOADER}.storage_options: the value is not a valid list",
    f"{RUN} --{LOADER} '[{{token: hunter2}}]'": f"{LOADER}: should be a mapping, not the list given",
    f"{RUN} --seed hunter2": "seed: should be a valid integer",
    f"{RUN} --run_mode hunter2": "run_mode: should be 'train'",
    f"{RUN} --context.max_device_memory hunter2": "context.max_device_memory: should be a size",
    f"{RUN} --model.fallback_config hunter2": "model.fallback_config: should be a mapping",
    f"{RUN} --train_url obs://key:a/hunter2@bucket/run": "train_url: should be an address",
    f"{RUN} --order hunter2": "argument --order: invalid int value",
    f'{RUN} --order "it\'s hunter2"': "argument --order: invalid int value",
    "run --config https://me:hunter2@example.invalid/a.yaml?sign=hunter2": "'https://example.invalid/a.yaml'",
    "check --config quickstart hunter2": "word 2 after --config",
    "check --config quickstart --devices hunter2": "argument --devices: should be a positive whole number",
    "check --config quickstart --json --samples hunter2": "argument --samples: invalid int value",
    "launch --workers 2 hunter2": "no script at word 2 after --workers",
    "launch --config quickstart --workers 2 hunter2": "word 2 after --workers",
    "launch --config quickstart --join hunter2": "argument --join: invalid choice",
    "modelarts hunter2 --config absent": "warning: the first word is not an option",
    "modelarts --config absent --platform_key=hunter2": "warning: --platform_key is not an option",
    "modelarts --config absent '--platform_key hunter2'": "warning: --platform_key... is not an option",
    "modelarts --config quickstart '--seed hunter2'": "error: --seed...: a key and its value are two words",
    "export a b --token=hunter2 hunter2": "unrecognized arguments: '--token', word 1 after --token",
    "report out --token=hunter2": "unrecognized arguments: '--token'",
    "--token hunter2 run": "argument COMMAND: invalid choice",
    "prepare hunter2": "argument KIND: invalid choice",
    f"{PREPARE} --token hunter2": "unrecognized arguments: '--token', word 1 after --token",
    f"{PREPARE} --seq_length hunter2": "argument --seq_length: should be a whole number",
    f"{PREPARE} --columns hunter2": "argument --columns: should be FIELD=COLUMN",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_located_without_its_value(line, capsys, monkeypatch):
    if line.startswith("modelarts"):
        monkeypatch.setenv("MA_NUM_GPUS", "1")
        monkeypatch.setenv(RESUME_VARIABLE, "0")  # The command would set it, and leave it for later tests.
    try:
        code = main(shlex.split(line))
    except SystemExit as stop:
        code = stop.code
    said = "".join(capsys.readouterr())
    assert code == 2 and MISTAKES[line] in said
    assert SECRET not in said.lower()


@pytest.mark.parametrize("words", [[SECRET], ["--a", f"[{SECRET}"]])
def test_a_traceback_has_no_value_either(words):
    with pytest.raises(InputError) as raised:
        parse_overrides(words)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_numbers_and_what_a_recipe_file_holds_are_still_shown(tmp_path):
    (tmp_path / "recipe.yaml").write_text("base_config: quickstart\nrun_mode: trian\n")
    with pytest.raises(InputError) as raised:
        load_recipe("recipe.yaml", {"runner_config.batch_size": -3})
    assert "not 'trian'" in str(raised.value) and "not -3" in str(raised.value)


def test_an_empty_value_is_not_taken_for_base64():
    assert parse_overrides(["--options", "load_checkpoint=", "a.B=c="]) == {"load_checkpoint": "", "a.B": "c="}


@pytest.mark.parametrize("password", ["plain", "with/slash", "with@sign", "with?mark", "12ab/c"])
def test_an_address_loses_its_password(password):
    assert without_url_secrets(f"at 's3://key:{password}@bucket/a?x=1' now") == "at 's3://bucket/a' now"


@pytest.mark.parametrize("address", ["http://host:80/a@b", "http://[::1]:80/a@b", "hf://datasets/a/b@main/c:d@e"])
def test_an_address_with_no_password_is_kept(address):
    assert without_url_secrets(address) == address
