"""The further families' folders, in and out. test_models.py compares their training. No model is compiled here."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from helpers import MORE_FAMILIES, ready_job, small_recipe, torch_model
from weight_helpers import SETTINGS, assert_slices_agree, edit_config, job_for, loaded, save_at_mp

from mindtrain.checkpoint.sources import specs_of
from mindtrain.errors import InputError
from mindtrain.export.exporting import export

IDS = torch.arange(40)[None] * 5
WEIGHTS = Path("model/model.safetensors")


def with_settings(**settings):
    return job_for(".", **{f"{SETTINGS}.{key}": value for key, value in settings.items()})


def exported(job, kind=transformers.AutoModelForCausalLM):
    export(save_at_mp(job, Path("saved"), 2), Path("exported"))
    model, report = kind.from_pretrained("exported", attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_loads(job, model):
    found = loaded(job)
    expected = {name: weight for name, weight in model.state_dict().items() if name in found or "lm_head" not in name}
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_array_equal(found[name], weight.numpy(), name)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_an_export_has_the_logits_of_the_folder_that_it_came_from(family):
    original = torch_model(family, "model")
    job = job_for(".")
    assert_slices_agree(job.weights, job.weights, specs_of(job.meta_model), 2)
    # Without the folder's own config.json to fall back on, the export must state every setting itself.
    job.choice.published.clear()
    job.choice.published["pad_token_id"] = None
    model = exported(job)
    assert type(model) is type(original) and torch.equal(model(IDS).logits, original(IDS).logits)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_every_family_can_be_a_reward_model(family):
    torch_model(family, "model")
    pair = {"chosen_input_ids": [5, 6], "rejected_input_ids": [5, 7]}
    job = ready_job(small_recipe(".", [pair], {"task.type": "reward"}))
    assert job.weights.description.endswith("with head.score random, from seed 0")
    if family != "glm4_moe":  # transformers has no classifier for it.
        assert exported(job, transformers.AutoModelForSequenceClassification).score.weight.shape == (1, 36)


def test_a_routers_bias_is_exported_in_float32():
    bias = torch_model("deepseek_v3", "model").model.layers[1].mlp.gate.e_score_correction_bias
    export(save_at_mp(with_settings(params_dtype="bfloat16"), Path("saved"), 1), Path("exported"))
    tensors = safetensors.torch.load_file("exported/model.safetensors")
    assert torch.equal(tensors.pop("model.layers.1.mlp.gate.e_score_correction_bias"), bias)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("llama", {"use_sliding_window": True, "sliding_window": 4}, "sliding_window"),
        ("qwen3", {"add_qkv_bias": True}, "attn_proj_has_bias"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "group_limited_greedy"}, "n_group"),
        ("glm4_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
    ],
)
def test_what_a_familys_class_in_transformers_lacks_stops_an_export(family, settings, key):
    torch_model(family).config.save_pretrained("model")
    with pytest.raises(InputError, match=f"{key}: it is .* but transformers' .*--approximate"):
        exported(with_settings(**settings))


def test_deepseeks_own_folder_is_read_without_its_code():
    model = torch_model("deepseek_v3", "model", q_lora_rank=None)
    own = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1, "seq_aux": True}
    edit_config(auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}, **own)
    assert_loads(job_for("."), model)
    edit_config(auto_map={"AutoModelForCausalLM": "modeling_deepseek.SparseDeepseek"})
    with pytest.raises(InputError, match="SparseDeepseek"):
        job_for(".")


def quantise(height, width):
    """Store each projection as PyTorch's 8-bit floats with a scale for each block. Return what they stand for."""
    tensors, meant = safetensors.torch.load_file(WEIGHTS), {}
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        weight = tensors[name]
        scales = torch.stack(
            [torch.stack([block.abs().max() for block in rows.split(width, 1)]) for rows in weight.split(height)]
        )
        scales /= 448
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
        meant[name] = tensors[name].float() * spread
    safetensors.torch.save_file(tensors, "quantised", {"format": "pt"})
    Path("quantised").replace(WEIGHTS)
    edit_config(quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [height, width]})
    return meant


def test_block_scaled_fp8_loads_as_the_product_of_its_codes_and_scales():
    model = torch_model("deepseek_v3", "model")
    model.load_state_dict(quantise(16, 8), strict=False)
    job = job_for(".")
    assert_loads(job, model)
    assert_slices_agree(job.weights, job.weights, specs_of(job.meta_model), 2)
    assert torch.equal(exported(job)(IDS).logits, model(IDS).logits)


def test_fp8_whose_blocks_are_not_as_stated_is_refused():
    torch_model("qwen2", "model")
    quantise(16, 8)
    edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(InputError, match=r"weight_scale_inv is \[3, 6\], but blocks of \[8, 8\] need \[5, 6\]"):
        job_for(".")
    edit_config("quantization_config")
    with pytest.raises(InputError, match="holds FP8 weights, but no config.json whose quantization_config"):
        job_for(".")
    edit_config(quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="only block-scaled FP8 can be read"):
        job_for(".")


def renamed(model, *replacements):
    tensors = {}
    for name, weight in model.state_dict().items():
        for old, new in replacements:
            name = name.replace(old, new)
        tensors[name] = weight.numpy()
    return tensors


def job_from(tensors):
    safetensors.numpy.save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, "w.safetensors")
    return job_for(".", load_checkpoint="w.safetensors")


LEGACY = [
    ("embed_tokens.weight", "tok_embeddings.embedding_weight"),
    ("model.norm.", "model.norm_out."),
    *((f"self_attn.{kind}_proj", f"attention.w{kind}") for kind in "qkvo"),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    *((f"{kind}_proj", f"w{number}") for number, kind in enumerate(["gate", "down", "up"], 1)),
    ("mlp.", "feed_forward."),
    ("block_sparse_moe.", "feed_forward."),
]


def test_qwen2_goes_in_and_out_under_mindformers_names():
    model = torch_model("qwen2", "model", tie_word_embeddings=False)
    tensors = renamed(model, *LEGACY)
    export(save_at_mp(job_from(tensors), Path("saved"), 1), Path("exported"), upstream_names=True)
    np.testing.assert_equal(safetensors.numpy.load_file("exported/model.safetensors"), tensors)

    for name in [name for name in tensors if ".wq." in name]:
        by_kv_head = [tensors.pop(name.replace("wq", f"w{kind}")).reshape(2, -1) for kind in "qkv"]
        tensors[name.replace("wq", "w_qkv")] = np.hstack(by_kv_head).reshape(160, -1).squeeze()
    assert_loads(job_from(tensors), model)


@pytest.mark.parametrize(
    ("family", "routed"), [("mixtral", "feed_forward"), ("qwen2_moe", "feed_forward.routed_experts")]
)
def test_experts_load_from_mindformers_stacks(family, routed):
    model = torch_model(family, "model")
    tensors = renamed(
        model, *LEGACY, ("feed_forward.gate.", f"{routed}.router.dense."), ("shared_expert", "shared_experts")
    )
    for matrix in ("w1", "w2", "w3"):
        each = [tensors.pop(f"model.layers.0.feed_forward.experts.{expert}.{matrix}.weight") for expert in range(5)]
        tensors[f"model.layers.0.{routed}.ffn.{matrix}.weight"] = np.stack(each)
    assert_loads(job_from(tensors), model)


def test_chatglms_own_folder_is_glm():
    model = torch_model("glm", "model", rope_theta=5e6, rms_norm_eps=1e-5)
    tensors = renamed(
        model,
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.norm", "transformer.encoder.final_layernorm"),
        ("model.layers", "transformer.encoder.layers"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn.o_proj", "self_attention.dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    )
    for name in [name for name in tensors if "q_proj" in name]:
        joined = np.concatenate([tensors.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"])
        tensors[name.replace("self_attn.q_proj", "self_attention.query_key_value")] = joined
    safetensors.numpy.save_file(tensors | {"transformer.rotary_pos_emb.inv_freq": np.ones(3, "f")}, WEIGHTS)
    own = dict(
        model_type="chatglm", architectures=["ChatGLMModel"], padded_vocab_size=261, hidden_size=36, num_layers=1
    )
    own |= dict(ffn_hidden_size=44, kv_channels=12, num_attention_heads=6, multi_query_group_num=2, rope_ratio=500)
    own |= dict(multi_query_attention=True, add_qkv_bias=True, layernorm_epsilon=1e-5, rmsnorm=True, seq_length=131072)
    own |= dict(auto_map={"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"}, pad_token_id=None)
    Path("model/config.json").write_text(json.dumps(own))
    assert torch.equal(exported(job_for("."))(IDS).logits, model(IDS).logits)
    edit_config(rmsnorm=False)
    with pytest.raises(InputError, match="config.json has rmsnorm: false"):
        job_for(".")
