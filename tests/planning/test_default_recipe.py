"""`mindtrain plan MODEL` sizes a model that has no recipe."""

import json

import pytest
import torch
import transformers
from helpers import FAMILIES, GPT_FAMILIES, ROOT

from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.planning.default_recipe import default_recipe


def answer(capsys, *words):
    code = main([*map(str, words), "--json"])
    return code, json.loads(capsys.readouterr().out)


def describe_model(family):
    positions = {"n_positions": 512} if family == "gpt2" else {}
    config = transformers.AutoConfig.for_model(family, **(FAMILIES | GPT_FAMILIES)[family] | positions)
    config.save_pretrained("model")
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.mark.parametrize(
    ("family", "flags", "length", "template"),
    [("qwen3_moe", ["--seq_length", 192], 192, "chat"), ("gpt2", [], 512, "alpaca")],
)
def test_the_recipe_for_a_folder_passes_check_once_it_has_data(capsys, family, flags, length, template):
    parameters = describe_model(family)
    code, report = answer(capsys, "plan", "--devices", 2, "model", *flags, "--global_batch_size", 4, "--top", 1)
    assert (code, report["parameters"], report["seq_length"], report["global_batch_size"]) == (0, parameters, length, 4)

    tokenizer = ByteTokenizer().load()
    tokenizer.chat_template = tokenizer.chat_template if template == "chat" else None
    tokenizer.save_pretrained("model")
    data = ["--train_dataset_dir", ROOT / "configs/data/train.jsonl", "--train_dataset.max_dropped_share", 1]
    code, checked = answer(capsys, "check", "--config", report["recipe"], *data)
    assert (code, checked["errors"]) == (0, []) and checked["seq_length"] == length
    assert ("### Response:" in checked["samples"][0]) == (template == "alpaca")


def test_any_key_of_lora_brings_the_rest_of_its_settings():
    recipe, shipped = default_recipe("model", 8, {"pet_config.lora_rank": 4}), load_recipe("qwen3/finetune_8b")
    assert (recipe.pet_config.lora_rank, recipe.pet_config.lora_alpha) == (4, 16)
    assert recipe.lr_schedule.options["learning_rate"] > shipped.lr_schedule.options["learning_rate"]
    assert default_recipe("model", 8, {}).pet_config is None


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "Name a model first"),
        (["qwen3/finetune_8b"], "Give a recipe with --config"),
        (["model", "--config", "quickstart"], "Unexpected argument"),
        (["model", "other"], "Unexpected argument"),
        (["./absent"], "there is no folder './absent'"),
        (["model", "--seq_length", 513], "513 is more than the model's 512 positions"),
    ],
)
def test_what_cannot_be_planned_is_refused(capsys, words, error):
    describe_model("gpt2")
    code, report = answer(capsys, "plan", *words)
    assert code == 2 and error in report["errors"][0]


def test_the_cluster_that_it_names_fits_at_that_clusters_own_batch(capsys):
    """2.16 billion parameters at 18 bytes each are 39 GB, which is more than two cards of 16 GB hold."""
    sizes = dict(vocab_size=1000, hidden_size=4096, intermediate_size=16384, num_hidden_layers=8)
    transformers.LlamaConfig(**sizes).save_pretrained("model")
    words = ["plan", "model", "--seq_length", 128, "--context.max_device_memory", "16GB", "--top", 1, "--devices"]
    code, report = answer(capsys, *words, 1)
    assert (code, report["fits"], report["smallest_devices"]) == (1, False, 4)
    assert answer(capsys, *words, 4)[0] == 0


def test_a_plan_keeps_a_named_dataset_strategy(capsys):
    describe_model("gpt2")
    named = ["--parallel.dataset_strategy", "data_parallel", "--parallel.full_batch", "None"]
    code, report = answer(capsys, "plan", "model", *named, "--devices", 2, "--global_batch_size", 4, "--top", 1)
    assert code == 0 and report["plans"][0]["overrides"]["parallel.dataset_strategy"] == "data_parallel"
    assert load_recipe(report["recipe"]).parallel.dataset_strategy == "data_parallel"
