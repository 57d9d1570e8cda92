"""What MindFormers' keys for a decoder do. Expected sizes are those of the published models."""

import mindspore as ms
import numpy as np
import pytest
from helpers import torch_model

from mindtrain.config.recipe import load_recipe, parse_recipe
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.rope import frequencies
from mindtrain.models.selection import choose_model
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.rows import RowShape
from mindtrain.tasks.building import build_network
from mindtrain.training.job import prepare_job

LLAMA = dict(type="LlamaConfig", vocab_size=64, hidden_size=64, num_layers=1, num_heads=4)
EXPERTS = dict(expert_num=8, num_experts_chosen=2)


def recipe_for(settings, **sections):
    return parse_recipe({"run_mode": "predict", "model": {"model_config": LLAMA | settings}} | sections)


def config_for(moe_config=None, **settings):
    return choose_model(recipe_for(settings, moe_config=moe_config)).config


def weights_of(settings, **sections):
    recipe, chip = recipe_for(settings, **sections), KernelChoice("Ascend910B1")
    network = build_network(recipe, choose_model(recipe), Mesh(Layout(1, 1, 1), connect=False), chip, RowShape(8))
    return network.backbone, {weight.name.removeprefix("layers.0.") for weight in network.get_parameters()}


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        (dict(hidden_size=4096), 11008),
        (dict(hidden_size=5120, multiple_of=256), 13824),
        (dict(hidden_size=8192, multiple_of=256, ffn_dim_multiplier=1.3), 28672),
        (dict(hidden_size=4096, multiple_of=1024, ffn_dim_multiplier=1.3), 14336),
        (dict(hidden_size=4096, multiple_of=256, intermediate_size=100), 100),
    ],
)
def test_the_mlps_width_follows_from_multiple_of(settings, width):
    assert config_for(**settings).intermediate_size == width


@pytest.mark.parametrize(
    ("settings", "family", "biases"),
    [
        (dict(qkv_has_bias=True), "Qwen2ForCausalLM", "q k v"),
        (dict(qkv_has_bias=True, attn_proj_has_bias=True), "LlamaForCausalLM", "q k v out"),
        (dict(qkv_has_bias=False), "LlamaForCausalLM", ""),
        (dict(type="Qwen3Config", intermediate_size=8, add_qkv_bias=True), "Qwen3ForCausalLM", "q k v"),
        (dict(add_bias_linear=True), "LlamaForCausalLM", "q k v out gate_up down"),
    ],
)
def test_which_projections_have_biases(settings, family, biases):
    model, names = weights_of(settings)
    found = {name.partition(".")[2].removesuffix("_bias") for name in names if name.endswith("_bias")}
    assert (type(model).__name__, found) == (family, set(biases.split()))


def test_llamas_recipes_have_the_head_size_that_mindformers_gives_them():
    assert config_for(kv_channels=128, rotary_emb_base=1e6).attention.head_dim == 16
    assert config_for(type="Qwen3Config", intermediate_size=8, kv_channels=128).attention.head_dim == 128


PLAIN = 10000.0 ** -np.linspace(0, 1, 8, endpoint=False)
LONGER = dict(factor=8.0, original_max_position_embeddings=64)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(extend_method="None", scaling_factor=1.0), PLAIN),
        (dict(extend_method="PI", scaling_factor=4), PLAIN / 4),
        (dict(extend_method="linear", scaling_factor={"factor": 2.0}), PLAIN / 2),
        (dict(extend_method="PI", scaling_factor=4, rope_scaling={"type": "linear", "factor": 4}), PLAIN / 4),
        (dict(extend_method="NTK", scaling_factor=3, theta=100), 300.0 ** -np.linspace(0, 1, 8, endpoint=False)),
        (dict(extend_method="LLAMA3", scaling_factor=LONGER), "llama3"),
        (dict(extend_method="YARN", scaling_factor=LONGER | dict(mscale=0.7, mscale_all_dim=0.5)), "yarn"),
    ],
)
def test_extend_method_stretches_the_positions(settings, expected):
    config, amplitude = config_for(**settings), 1
    if isinstance(expected, str):
        scaling = dict(rope_type=expected, low_freq_factor=1.0, high_freq_factor=4.0) | settings["scaling_factor"]
        rotary = torch_model("llama", rope_scaling=scaling).model.rotary_emb
        expected, amplitude = rotary.inv_freq.numpy(), rotary.attention_scaling
    np.testing.assert_allclose(frequencies(16, config.rope_theta, config.rope_scaling), expected, rtol=1e-5)
    assert config.rope_scaling.amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize(
    ("settings", "moe_config", "message"),
    [
        (dict(scaling_factor=4), None, "scaling_factor: it needs an extend_method"),
        (dict(extend_method="YARN"), None, "scaling_factor: YARN scaling needs this key"),
        (
            dict(extend_method="PI", scaling_factor=4, rope_scaling=LONGER | {"rope_type": "yarn"}),
            None,
            "rope_scaling: scaling_factor would replace it",
        ),
        (dict(extend_method="ALiBi"), None, "extend_method: should be"),
        (dict(position_embedding_type="learned_absolute"), None, "position_embedding_type: should be"),
        (dict(emb_dropout_prob=0.1), None, "emb_dropout_prob: dropout on the embedding is not supported"),
        (dict(post_layer_norm=False), None, "post_layer_norm: a model with no final norm is not supported"),
        ({}, EXPERTS | dict(aux_loss_types=["device"], aux_loss_factors=[0.1]), "aux_loss_types"),
        ({}, EXPERTS | dict(n_group=3), "n_group 3 does not split 8 experts"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused_by_name(settings, moe_config, message):
    with pytest.raises(InputError, match=message):
        config_for(moe_config, **settings)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({}, ms.bfloat16), ({"fp32_residual_connection": True}, ms.float32), ({"residual_dtype": "float32"}, ms.float32)],
)
def test_the_residual_stream_can_be_float32(settings, dtype):
    model, _ = weights_of(settings)
    block = model.layers[0]
    summed = block.add.local(ms.Tensor([256.0], model.embedding.result_dtype), ms.Tensor([0.5], ms.float32))
    assert summed.dtype == dtype and float(summed.float().asnumpy()[0]) == (256.5 if dtype == ms.float32 else 256)
    assert block.mlp_norm.compute_dtype == ms.bfloat16


def test_llama_with_experts_is_mixtral_or_with_a_shared_one_qwen2_moe():
    model, names = weights_of(dict(intermediate_size=24), moe_config=EXPERTS)
    assert type(model).__name__ == "MixtralForCausalLM" and "mlp.shared.down" not in names
    shared = EXPERTS | dict(shared_expert_num=8.0, use_shared_expert_gating=True, norm_topk_prob=False)
    model, names = weights_of(dict(intermediate_size=24, qkv_has_bias=True), moe_config=shared)
    mlp = model.layers[0].mlp
    assert type(model).__name__ == "Qwen2MoeForCausalLM" and {"mlp.shared.score", "attention.q_bias"} <= names
    assert (mlp.experts.down.inputs, mlp.shared.down.inputs, mlp.router.choose.normalise) == (24, 192, False)


@pytest.mark.parametrize(
    ("keys", "capacity", "policy"),
    [
        (dict(capacity_factor=1.1, enable_sdrop=True), 1.1, "position"),
        (dict(capacity_factor=-1), None, "probs"),
        (dict(capacity_factor=1.5, use_gmm=True), None, "probs"),
    ],
)
def test_when_moe_config_drops_tokens(keys, capacity, policy):
    routing = config_for(EXPERTS | keys, intermediate_size=8).routing(Layout(1, 1, 1))
    assert (routing.capacity_factor, routing.drop_policy) == (capacity, policy)


def test_deepseeks_router_from_moe_config_and_its_callback():
    older = EXPERTS | dict(moe_intermediate_size=8, first_k_dense_replace=1, use_gating_sigmoid=True, n_group=4)
    older |= dict(topk_group=2, aux_loss_factor=0.05, aux_loss_types=["expert"], aux_loss_factors=[1e-4])
    older |= dict(balance_via_topk_bias=True, topk_bias_update_rate=0.001, routed_scaling_factor=2.5)
    callback = dict(type="TopkBiasBalanceCallback", topk_bias_update_rate=0.004, num_layers=2, expert_num=8)
    settings = dict(type="DeepseekV3Config", num_layers=2, intermediate_size=16, mtp_depth=1, extend_method="None")
    recipe = recipe_for(settings, moe_config=older, callbacks=[callback])
    config = choose_model(recipe).config
    routing = config.routing(Layout(1, 1, 1))
    assert (routing.sigmoid, routing.groups, routing.scale, routing.bias_rate) == (True, (4, 2, 2), 2.5, 0.004)
    assert (config.balance_coefficient, config.sparse_layers, recipe.callbacks) == (1e-4, [1, 2], [])


def test_chatglms_keys():
    settings = dict(type="ChatGLM2Config", ffn_hidden_size=96, kv_channels=16, multi_query_group_num=2, rope_ratio=500)
    sizes = config_for(multi_query_attention=True, **settings).attention
    assert (sizes.kv_heads, sizes.rope_theta, sizes.rotary_dim, sizes.rotary_interleaved) == (2, 5e6, 8, True)
    assert config_for(multi_query_attention=False, **settings).attention.kv_heads == 4


def test_weights_whose_folder_has_other_maths_than_an_older_recipe_are_refused():
    """MindFormers' recipe for DeepSeek-V3 has neither YaRN nor the groups that the weights were trained with."""
    config = torch_model("deepseek_v3").config
    config.save_pretrained("model")
    settings = dict(type="DeepseekV3Config", num_heads=6, intermediate_size=44, extend_method="None")
    older = dict(expert_num=12, num_experts_chosen=3, moe_intermediate_size=20, routed_scaling_factor=2.5)
    with pytest.raises(InputError, match="rope_scaling is .*yarn.* n_group is 4, not 1"):
        choose_model(recipe_for(settings, moe_config=older, load_checkpoint="model"))


def test_a_shipped_recipe_is_sized_but_not_run_with_no_hub_in_reach(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    assert choose_model(load_recipe("qwen3/finetune_8b")).config.intermediate_size == 12288
    with pytest.raises(InputError, match="'Qwen/Qwen3-8B' is not a folder, and the hub did not supply it"):
        prepare_job(load_recipe("qwen3/finetune_8b"), None, reads_inputs=False).require_everything()
    other = load_recipe("qwen3/finetune_8b", {"pretrained_model_dir": "Qwen/Qwen3-32B"})
    assert choose_model(other).config.intermediate_size == 25600
    with pytest.raises(InputError, match="'Qwen/Qwen3-4B' is not a folder, and the hub did not supply it"):
        choose_model(load_recipe("qwen3/finetune_8b", {"pretrained_model_dir": "Qwen/Qwen3-4B"}))
