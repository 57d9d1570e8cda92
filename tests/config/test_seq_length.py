"""The top-level seq_length reaches every length, and a length beyond the model's positions is refused."""

import re
import shlex

import numpy as np
import pytest
import transformers
from helpers import ROOT, random_samples, ready_job, small_recipe
from mindspore.mindrecord import FileWriter

from mindtrain.cli import main
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import load_recipe, with_overrides
from mindtrain.errors import InputError
from mindtrain.training.job import prepare_job

SETTINGS = "model.model_config"
HANDLERS = "train_dataset.data_loader.handler"
SAMPLES = random_samples([9, 16, 5, 12])
SMALL = dict(vocab_size=260, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


def problems_of(recipe):
    return list(prepare_job(recipe, 1, reads_inputs=False).problems.found)


@pytest.mark.parametrize("name", ["qwen3/tiny", "qwen3/dpo_tiny", "bloom/tiny", "mllama/tiny", "pangu_alpha/tiny"])
def test_one_key_sets_the_rows_of_each_kind_of_data(name):
    evaluates = {"do_eval": True} if name.startswith("qwen3") else {}
    recipe = load_recipe(name, {"seq_length": 72, "use_parallel": False} | evaluates)
    job = prepare_job(with_overrides(recipe, {"seq_length": 88}), 1, reads_inputs=False)
    assert not job.problems.found
    assert {job.choice.config.seq_length, *(each.shape.seq_length for each in job.datasets.values())} == {88}


def test_it_reaches_the_members_of_a_mix_and_megatrons_config():
    corpus = {"type": "TextCorpusDataLoader", "dataset_dir": "a.txt", "seq_length": 8}
    megatron = {"type": "BlendedMegatronDatasetDataLoader", "config": {"seq_length": 8}}
    mix = {"mix": [{"data_loader": corpus}, {"data_loader": megatron}]}
    first, second = load_recipe("quickstart", {"train_dataset": mix, "seq_length": 24}).train_dataset.mix
    assert first.data_loader["seq_length"] == second.data_loader["config"]["seq_length"] == 24


def test_a_cut_before_packing_keeps_its_share_of_the_row():
    def lengths(recipe):
        return [handler["seq_length"] for handler in recipe.train_dataset.data_loader.options["handler"]]

    halved = load_recipe("qwen3/dpo_8b", {f"{HANDLERS}.0.seq_length": 512, "seq_length": 1024})
    assert lengths(halved) == [512, 1024]
    assert lengths(with_overrides(halved, {"seq_length": 8192})) == [4096, 8192]
    assert lengths(load_recipe("qwen3/dpo_8b", {"seq_length": 8192})) == [8192, 8192]


def test_an_override_that_the_key_would_undo_is_refused():
    recipe = load_recipe("quickstart", {"seq_length": 64})
    with pytest.raises(InputError, match=f"--{SETTINGS}.seq_length: it is 32, but seq_length sets every length to 64"):
        with_overrides(recipe, {f"{SETTINGS}.seq_length": 32})
    with pytest.raises(InputError, match=f"^--{SETTINGS}.seq_length: should be a positive whole number.$"):
        with_overrides(recipe, {f"{SETTINGS}.seq_length": "hunter2"})
    with pytest.raises(InputError) as refusal:
        with_overrides(recipe, {"seq_length": 0})
    assert [problem.partition(":")[0] for problem in refusal.value.problems] == ["seq_length"]


def test_stored_rows_of_another_length_are_refused_by_name():
    writer = FileWriter("rows.mindrecord")
    writer.add_schema({"input_ids": {"type": "int32", "shape": [-1]}})
    writer.write_raw_data([{"input_ids": np.arange(33, dtype=np.int32)}] * 4)
    writer.commit()
    loader = {"type": "MindDataset", "dataset_dir": "rows.mindrecord"}
    recipe = small_recipe(".", SAMPLES, {"train_dataset.data_loader": loader})
    assert len(ready_job(recipe).datasets["train_dataset"]) == 8  # The model's own length of 16 cuts each in two.
    assert len(ready_job(with_overrides(recipe, {"seq_length": 32})).datasets["train_dataset"]) == 4
    with pytest.raises(InputError, match="rows.mindrecord have 33 tokens, .* of 32, but seq_length is 16"):
        ready_job(with_overrides(recipe, {"seq_length": 16}))

    # With no length in the recipe, the file's own is held against the model's positions.
    unstated = {f"{SETTINGS}.seq_length": None, f"{SETTINGS}.max_position_embeddings": 32}
    assert ready_job(recipe := with_overrides(recipe, unstated)).rows.seq_length == 32
    with pytest.raises(InputError, match="seq_length: 32 is more than the model's 31 positions"):
        ready_job(with_overrides(recipe, {f"{SETTINGS}.max_position_embeddings": 31}))


def test_prepared_pairs_of_another_length_are_refused_by_name():
    words = ["--output", "pairs", "--tokenizer", "ByteTokenizer", "--seq_length", "136"]
    assert main(["prepare", "pairs", str(ROOT / "configs/bloom/pairs/train.jsonl"), *words]) == 0
    keys = {"train_dataset.data_loader.dataset_dir": "pairs", "use_parallel": False, "do_eval": False}
    assert ready_job("bloom/tiny", keys | {"seq_length": 136}).rows.seq_length == 136
    with pytest.raises(InputError, match="rows of pairs have 136 tokens, .* but seq_length is 128"):
        ready_job("bloom/tiny", keys | {"seq_length": 128})


def scaled(kind, factor, original=None):
    own = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    return {"rope_scaling": {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original} | own}


# The lengths are those on the model cards.
@pytest.mark.parametrize(
    ("published", "written", "longest"),
    [
        pytest.param({"max_position_embeddings": 4096}, {}, 4096, id="Llama-2"),
        pytest.param({"max_position_embeddings": 4096}, scaled("linear", 4.0), 16384, id="vicuna-16k"),
        pytest.param({"max_position_embeddings": 40960}, scaled("yarn", 4.0, 32768), 131072, id="Qwen3"),
        pytest.param({"max_position_embeddings": 163840} | scaled("yarn", 40.0, 4096), {}, 163840, id="DeepSeek-V3"),
        pytest.param({"max_position_embeddings": 131072} | scaled("llama3", 8.0, 8192), {}, 131072, id="Llama-3.1"),
        pytest.param({"max_position_embeddings": 131072} | scaled("llama3", 32.0, 8192), {}, 131072, id="Llama-3.2"),
        pytest.param({"max_position_embeddings": 64}, {"extend_method": "NTK", "scaling_factor": 2}, 128, id="NTK"),
    ],
)
def test_rope_takes_rows_up_to_its_stretched_positions_and_the_advice_works(published, written, longest):
    transformers.LlamaConfig(**SMALL | published).save_pretrained("model")
    recipe = small_recipe(".", SAMPLES, {f"{SETTINGS}.{key}": value for key, value in written.items()})
    assert not problems_of(with_overrides(recipe, {"seq_length": longest}))
    (problem,) = problems_of(recipe := with_overrides(recipe, {"seq_length": longest + 1}))
    assert problem.startswith(f"seq_length: {longest + 1} is more than the model's {longest} positions.")
    assert not problems_of(with_overrides(recipe, {f"{SETTINGS}.max_position_embeddings": longest + 1}))
    if flag := re.search(r"--\S+ '.*'", problem):
        assert not problems_of(with_overrides(recipe, parse_overrides(shlex.split(flag[0]))))


def test_a_learned_table_is_a_limit_and_alibi_has_none():
    transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=32).save_pretrained("model")
    (problem,) = problems_of(small_recipe(".", SAMPLES, {"seq_length": 33}))
    assert "33 is more than the model's 32 positions" in problem and "n_positions" in problem
    transformers.BloomConfig(hidden_size=16, n_layer=1, n_head=2, max_position_embeddings=32).save_pretrained("model")
    assert not problems_of(small_recipe(".", SAMPLES, {"seq_length": 33}))


def test_a_prediction_is_held_to_the_length_that_its_texts_can_reach():
    keys = {"run_mode": "predict", "seq_length": 64, f"{SETTINGS}.max_position_embeddings": 32}
    assert "64 is more than the model's 32 positions" in problems_of(small_recipe(".", SAMPLES, keys))[0]
    assert not problems_of(small_recipe(".", SAMPLES, keys | {f"{SETTINGS}.max_decode_length": 32}))
