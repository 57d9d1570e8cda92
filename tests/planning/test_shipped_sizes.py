"""A shipped recipe builds the model that `pretrained_model_dir` names, and its own only when that is empty."""

import pytest
import torch
import transformers

from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.planning.subject import Subject
from mindtrain.training.job import prepare_job

DECODER = dict(vocab_size=320, hidden_size=64, intermediate_size=80, num_hidden_layers=5, num_attention_heads=8)
DECODER |= dict(num_key_value_heads=4)
TOWER = dict(hidden_size=32, intermediate_size=48, attention_heads=4, num_hidden_layers=2, num_global_layers=1)
TOWER |= dict(image_size=28, intermediate_layers_indices=[1], intermediate_layers_are="outputs", vision_output_dim=64)
TEXT = DECODER | dict(cross_attention_layers=[2], bos_token_id=1, eos_token_id=2, pad_token_id=3)
TEXT |= dict(rope_scaling={"rope_type": "default"})
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
# Recipe -> a model of other sizes, and the parameters that the recipe adds to it.
OTHERS = {
    "qwen3/finetune_8b": (transformers.Qwen3Config(**DECODER, head_dim=16, tie_word_embeddings=True), 0),
    "llama/finetune_8b": (transformers.LlamaConfig(**DECODER, max_position_embeddings=4096), 0),
    "qwen3_moe/finetune_30b_a3b": (transformers.Qwen3MoeConfig(**DECODER, **EXPERTS, head_dim=16), 0),
    "bloom/reward_7b": (transformers.BloomConfig(vocab_size=320, hidden_size=64, n_layer=3, n_head=8), 64),
    "mllama/finetune_11b": (transformers.MllamaConfig(vision_config=TOWER, text_config=TEXT), 0),
}


def subject(name, folder):
    # A recipe's layout is for its own model.
    overrides = {"pretrained_model_dir": folder, "use_parallel": False, "recompute_config": {}}
    job = prepare_job(load_recipe(name, overrides), None, reads_inputs=False)
    job.problems.raise_any()
    return Subject.of(job)


@pytest.mark.parametrize("name", OTHERS)
def test_the_sizes_are_the_named_models(name):
    config, added = OTHERS[name]
    config.save_pretrained("other")
    kind = transformers.AutoModelForImageTextToText if "mllama" in name else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        expected = kind.from_config(config).num_parameters() + added
    found = subject(name, "other")
    assert (found.name, found.parameters) == ("other", expected)


def test_with_no_model_named_the_sizes_are_the_recipes_own():
    found = subject("llama/finetune_8b", "")
    layer = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336 + 2 * 4096
    assert (found.name, found.parameters) == (None, 32 * layer + 2 * 128256 * 4096 + 4096)


def test_a_fallback_that_is_no_mapping_is_refused():
    with pytest.raises(InputError, match="model.fallback_config: should be a mapping"):
        load_recipe("quickstart", {"model.fallback_config": 8})
