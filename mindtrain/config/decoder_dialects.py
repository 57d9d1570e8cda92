"""MindFormers' two ways to describe a decoder, and ChatGLM's, in the Hugging Face keys that the models read.

Most of their keys are only other names. The functions here are for those that mean something else.
"""

from collections.abc import Mapping
from typing import Any, Literal

from mindtrain.config.schema import Count, Dtype, Positive, Section, parse
from mindtrain.config.upstream import set_aside
from mindtrain.errors import InputError, Problems

_KEY = "model.model_config"


def _spellings(**other_names: str) -> dict[str, str]:
    return {other: key for key, others in other_names.items() for other in others.split()}


SPELLINGS = _spellings(
    vocab_size="padded_vocab_size",
    num_hidden_layers="n_layer",
    num_attention_heads="num_heads n_head",
    num_key_value_heads="n_kv_heads num_query_groups",
    head_dim="kv_channels",
    intermediate_size="ffn_hidden_size",
    rms_norm_eps="layernorm_epsilon layer_norm_epsilon",
    rope_theta="theta rotary_base",
    rotary_interleaved="rope_interleave",
    attention_bias="qkv_has_bias add_qkv_bias qkv_bias",
    use_qk_norm="qk_layernorm",
    initializer_range="init_method_std",
)
MOE_SPELLINGS = _spellings(
    num_experts="num_local_experts n_routed_experts num_moe_experts",
    num_experts_per_tok="moe_router_topk",
    moe_intermediate_size="moe_ffn_hidden_size",
    n_shared_experts="shared_expert_num",
    shared_expert_intermediate_size="moe_shared_expert_intermediate_size",
    scoring_func="moe_router_score_function",
    n_group="moe_router_num_groups",
    topk_group="moe_router_group_topk",
    routed_scaling_factor="moe_router_topk_scaling_factor",
    router_dense_type="moe_router_dtype",
    capacity_factor="moe_expert_capacity_factor",
)
LOOKAHEAD_SPELLINGS = _spellings(
    num_nextn_predict_layers="mtp_depth mtp_num_layers", mtp_loss_factor="mtp_loss_scaling_factor"
)
LATENT_SPELLINGS = _spellings(qk_rope_head_dim="qk_pos_emb_head_dim")

_ROPE_TYPES = {"PI": "linear", "linear": "linear", "YARN": "yarn", "LLAMA3": "llama3", "DYNAMIC_NTK": "dynamic"}
_CHATGLM_ROPE_THETA = 10000


class Translated(Section):
    """The keys that take effect through others."""

    multiple_of: Count | None = None
    """With no `intermediate_size`, that is 8/3 of `hidden_size`, rounded up to a multiple of this (or of 256)."""
    ffn_dim_multiplier: Positive | None = None
    """Multiplies that width before the rounding, after 0.01 is added to it."""
    extend_method: Literal["PI", "NTK", "YARN", "LLAMA3", "DYNAMIC_NTK", "linear"] | None = None
    """How RoPE is stretched by `scaling_factor`. `NTK` multiplies `rope_theta`; the others set `rope_scaling`."""
    scaling_factor: Positive | dict[str, Any] | None = None
    """The factor of that stretch, or a mapping with the keys of `rope_scaling`."""
    position_embedding_type: Literal["rope", "partial_rope", "yarn", "llama3"] | None = None
    """`yarn` and `llama3` choose that RoPE scaling. The other two change nothing."""
    max_position_embedding: Count | None = None
    """Stands for `max_position_embeddings`. `extend_method: DYNAMIC_NTK` takes it as the original length."""
    add_bias_linear: bool | None = None
    """Gives a bias to the projections of attention and of dense MLPs."""
    untie_embeddings_and_output_weights: bool | None = None
    """The opposite of `tie_word_embeddings`."""
    residual_dtype: Dtype | None = None
    """`float32` sets `fp32_residual_connection`. With any other, the residual stream is in `compute_dtype`."""


class ChatGlmKeys(Section):
    multi_query_attention: bool = True
    """False leaves `multi_query_group_num` unused."""
    multi_query_group_num: Count | None = None
    """Sets `num_key_value_heads`."""
    rope_ratio: Positive | None = None
    """Sets `rope_theta` to 10,000 times this."""


def from_chatglm(values: Mapping[str, Any]) -> dict[str, Any]:
    keys, rest = _taken_out(ChatGlmKeys, values)
    if "multi_query_group_num" in keys.model_fields_set and keys.multi_query_attention:
        rest.setdefault("num_key_value_heads", keys.multi_query_group_num)
    if keys.rope_ratio:
        rest.setdefault("rope_theta", _CHATGLM_ROPE_THETA * keys.rope_ratio)
    return rest


def in_our_keys(written: Mapping[str, Any], published: Mapping[str, Any], default_theta: float) -> dict[str, Any]:
    """Translate a recipe's `model_config`, which will be laid over the config.json `published`."""
    problems, values = Problems(), dict(written)
    with problems.collect():
        keys, values = _taken_out(Translated, set_aside(written, _KEY, "decoder", problems))
        if keys.max_position_embedding:
            values.setdefault("max_position_embeddings", keys.max_position_embedding)
        known = {SPELLINGS.get(key, key): value for key, value in (*published.items(), *values.items()) if value}
        implied = _mlp_width(keys, known) | _biases(keys, values)
        if keys.untie_embeddings_and_output_weights is not None:
            implied["tie_word_embeddings"] = not keys.untie_embeddings_and_output_weights
        if keys.residual_dtype:
            implied["fp32_residual_connection"] = keys.residual_dtype == "float32"
        # A key that the recipe writes in our spelling wins, except that NTK scaling multiplies the base.
        values = implied | values
        if rope := _rope(keys, known, default_theta):
            _require_scaling_kept(values.get("rope_scaling"), rope.get("rope_scaling"))
            values = {key: value for key, value in values.items() if SPELLINGS.get(key, key) not in rope} | rope
    problems.raise_any()
    return values


def _taken_out(section: type[Any], values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    own = {key: value for key, value in values.items() if key in section.model_fields}
    return parse(section, own, _KEY), {key: value for key, value in values.items() if key not in own}


def _mlp_width(keys: Translated, known: Mapping[str, Any]) -> dict[str, int]:
    """As in Meta's Llama, it is 8/3 of the hidden size, times any multiplier, rounded up. A stated width wins."""
    hidden_size = str(known.get("hidden_size"))
    if not (keys.multiple_of or keys.ffn_dim_multiplier) or "intermediate_size" in known or not hidden_size.isdecimal():
        return {}
    width, step = 4 * int(hidden_size), keys.multiple_of or 256
    if keys.ffn_dim_multiplier:
        # With this hundredth, a multiple of 256 gives the widths for which Meta used 1,024 or 4,096.
        width = int((keys.ffn_dim_multiplier + 0.01) * width)
    return {"intermediate_size": -(-int(2 * width / 3) // step) * step}


def _biases(keys: Translated, values: Mapping[str, Any]) -> dict[str, bool]:
    """MindFormers' keys for q, k and v leave the output projection without a bias, unlike `attention_bias`."""
    names_qkv = any(key in values for key in ("qkv_has_bias", "add_qkv_bias"))
    if keys.add_bias_linear:
        return {"attn_proj_has_bias": True, "mlp_bias": True} | ({} if names_qkv else {"attention_bias": True})
    if keys.add_bias_linear is None:
        return {"attn_proj_has_bias": False} if names_qkv else {}
    return {"attn_proj_has_bias": False, "mlp_bias": False}


def _rope(keys: Translated, known: Mapping[str, Any], default_theta: float) -> dict[str, Any]:
    given, asked = keys.scaling_factor, keys.position_embedding_type
    scaling: dict[str, Any] = dict(given) if isinstance(given, dict) else {"factor": given or 1.0}
    # DeepSeek-V3's recipes may leave the method out, and only YaRN has a beta_fast.
    kind = _ROPE_TYPES.get(keys.extend_method or "") or ("yarn" if "beta_fast" in scaling else None)
    kind = kind or (asked if asked in ("yarn", "llama3") else None)
    if keys.extend_method == "NTK":
        base = {key: known[key] for key in ("rope_theta", "max_position_embeddings") if key in known}
        stated = parse(_Ntk, {"rope_theta": default_theta, **base, **scaling}, _KEY)
        positions = stated.max_position_embeddings and int(stated.max_position_embeddings * max(stated.factor, 1))
        return {"rope_theta": stated.rope_theta * stated.factor, "max_position_embeddings": positions}
    if kind is None:
        if scaling.get("factor", 1) != 1:
            raise InputError(f"{_KEY}.scaling_factor: it needs an extend_method, such as PI or YARN. Or remove it.")
        return {}
    if given is None:
        under = known.get("rope_scaling")
        if isinstance(under, dict) and kind in (under.get("rope_type"), under.get("type")):
            return {}
        raise InputError(f"{_KEY}.scaling_factor: {keys.extend_method or asked} scaling needs this key.")
    if kind == "dynamic":
        scaling.setdefault("original_max_position_embeddings", keys.max_position_embedding)
    return {"rope_scaling": scaling | {"rope_type": kind}}


def _require_scaling_kept(written: Any, implied: dict[str, Any] | None) -> None:
    """Refuse a `rope_scaling` that says something other than the MindFormers keys that would replace it."""
    if not (implied and isinstance(written, Mapping)):
        return
    if any(implied.get("rope_type" if key == "type" else key) != value for key, value in written.items()):
        raise InputError(
            f"{_KEY}.rope_scaling: scaling_factor would replace it with a different {implied['rope_type']} scaling. "
            "Set rope_scaling to None, or remove scaling_factor and extend_method."
        )


class _Ntk(Section):
    rope_theta: Positive
    factor: Positive
    max_position_embeddings: Count | None = None
