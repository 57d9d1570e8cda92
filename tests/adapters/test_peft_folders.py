"""From a PEFT folder, through our weights and a checkpoint, to both kinds of export. Nothing is compiled."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import FAMILIES, GPT_FAMILIES, MORE_FAMILIES, VOCAB, ready_job, small_recipe, torch_model
from peft_helpers import FROM_FOLDER, IDS, assert_same_logits, load_model, peft_adapter, saved_untrained
from vision_helpers import torch_mllama, vision_recipe
from weight_helpers import job_for

from mindtrain.errors import InputError
from mindtrain.export.adapter import export_adapter
from mindtrain.export.exporting import export
from mindtrain.training.compile_cache import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONFIG = Path("adapter/adapter_config.json")
WEIGHTS = Path("adapter/adapter_model.safetensors")


def assert_both_exports_equal(expected, job=None, kind=transformers.AutoModelForCausalLM, ids=IDS, grown=None):
    saved = saved_untrained(job or job_for(".", **FROM_FOLDER))
    export(saved, Path("merged"))
    assert_same_logits(load_model("merged", kind), expected, ids)
    export_adapter(saved, Path("again"))
    base = kind.from_pretrained("model", **({"num_labels": 1} if "Sequence" in kind.__name__ else {}))
    if grown:
        base.resize_token_embeddings(grown)
    assert_same_logits(peft.PeftModel.from_pretrained(base, "again"), expected, ids)


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES, *GPT_FAMILIES])
def test_every_linear_layer_of_every_family_goes_there_and_back(family):
    expected = peft_adapter(torch_model(family, "model"), target_modules="all-linear")
    assert_both_exports_equal(expected)
    ours, theirs = (safetensors.torch.load_file(f"{folder}/{WEIGHTS.name}") for folder in ("again", "adapter"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "up_proj"], "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "k_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("bloom", {"target_modules": ["word_embeddings"]}),
        ("qwen3", {"target_modules": ["v_proj"], "layers_to_transform": [1], "modules_to_save": ["norm", "mlp"]}),
        ("qwen3", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["attn"]}),
        ("llama", {"target_modules": ["v_proj"], "trainable_token_indices": [9, 259, 3]}),
        ("qwen3", {"target_modules": ["v_proj"], "trainable_token_indices": [9, 259]}),
        ("qwen3", {"target_modules": ["v_proj"], "trainable_token_indices": {"embed_tokens": [9], "lm_head": [9]}}),
    ],
)
def test_tables_and_whole_modules_go_there_and_back(family, options):
    assert_both_exports_equal(peft_adapter(torch_model(family, "model"), **options))


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [VOCAB, VOCAB + 2]}, {}]
)
def test_an_adapter_of_a_grown_vocabulary_grows_the_model(options):
    torch_model("qwen3", "model")
    model = load_model("model")
    model.resize_token_embeddings(VOCAB + 3)
    expected = peft_adapter(model, target_modules=["q_proj"], **options)
    assert_both_exports_equal(expected, ids=IDS + 3, grown=VOCAB + 3)


def test_a_reward_models_adapter_carries_its_head():
    kind = transformers.AutoModelForSequenceClassification
    torch_model("qwen3", "model")
    expected = peft_adapter(kind.from_pretrained("model", num_labels=1), target_modules=["o_proj"], task_type="SEQ_CLS")
    pair = {"chosen_input_ids": [5, 6], "rejected_input_ids": [5, 7]}
    job = ready_job(small_recipe(".", [pair], {"task.type": "reward"} | FROM_FOLDER))
    assert_both_exports_equal(expected, job, kind)


def test_mllamas_adapter_has_the_names_of_the_loaded_model(tmp_path):
    peft_adapter(torch_mllama(tmp_path / "model"), target_modules="all-linear")
    records = [{"conversations": [{"from": "user", "value": "Hi"}, {"from": "assistant", "value": "Ho"}]}]
    keys = {"pretrained_model_dir": str(tmp_path / "model"), "model.model_config": {"seq_length": 64}} | FROM_FOLDER
    keys["train_dataset.data_loader.text_only"] = True
    keys["model.model_config"]["vision_model"] = {"model_config": {"intermediate_layers_indices": [1, 3]}}
    export_adapter(saved_untrained(ready_job(vision_recipe(tmp_path, records, keys))), Path("again"))
    ours, theirs = (safetensors.torch.load_file(f"{folder}/{WEIGHTS.name}") for folder in ("again", "adapter"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"alora_invocation_tokens": [1]},
        {"of_a_later_release": 1},
        {"peft_type": "IA3"},
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(option):
    peft_adapter(torch_model("qwen3", "model"), target_modules=["q_proj"])
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | option))
    with pytest.raises(InputError, match=f"adapter_dir: .* has {next(iter(option))}"):
        job_for(".", **FROM_FOLDER)


def test_an_adapter_that_is_damaged_or_of_another_model_is_refused():
    peft_adapter(torch_model("qwen3", num_hidden_layers=3), target_modules=["q_proj"])
    torch_model("qwen3", "model")
    with pytest.raises(InputError, match="it adapts model.layers.2.self_attn.q_proj, which is no linear layer"):
        job_for(".", **FROM_FOLDER)
    peft_adapter(torch_model("qwen3", hidden_size=16), target_modules=["q_proj"])
    with pytest.raises(InputError, match=r"lora_A.weight is \[3, 16\], but this model .* needs \[3, 32\]"):
        job_for(".", **FROM_FOLDER)
    peft_adapter(torch_model("qwen3"), target_modules=["q_proj"])
    tensors = safetensors.torch.load(WEIGHTS.read_bytes())
    del tensors["base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"]
    safetensors.torch.save_file(tensors, WEIGHTS)
    with pytest.raises(InputError, match="lacks model.layers.1.self_attn.q_proj.lora_B"):
        job_for(".", **FROM_FOLDER)
    WEIGHTS.rename(WEIGHTS.with_suffix(".bin"))
    with pytest.raises(InputError, match="pickle"):
        job_for(".", **FROM_FOLDER)


def test_a_module_whose_parts_have_different_inputs_is_exported_only_merged():
    saved = saved_untrained(ready_job("pangu_alpha/tiny", {"pet_config.lora_rank": 2, "context.device_target": "CPU"}))
    with pytest.raises(InputError, match="attn.c_attn have different inputs"):
        export_adapter(saved, Path("again"), approximate=True)
    assert export(saved, Path("merged")) == saved and Path("merged/model.safetensors").exists()


def test_an_adapter_cannot_carry_a_change_to_the_base_models_maths():
    torch_model("qwen3", "model")
    saved = saved_untrained(job_for(".", **{"pet_config.lora_rank": 2, "model.model_config.rope_theta": 77}))
    with pytest.raises(InputError, match="made rope_theta 77.0, not 10000"):
        export_adapter(saved, Path("again"))


def test_compiled_graphs_are_not_reused_for_another_adapter_in_the_same_folder():
    peft_adapter(torch_model("qwen3", "model"), target_modules=["q_proj"])
    first = job_for(".", **FROM_FOLDER)
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | {"lora_alpha": 7}))
    assert len({fingerprint(job, job.kernels(None)) for job in (first, job_for(".", **FROM_FOLDER))}) == 2
