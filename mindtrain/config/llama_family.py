"""MindFormers runs Qwen2, Qwen2-MoE and Mixtral as `LlamaConfig` with a few more keys. This finds which is meant.

Each is then built as its own family, so that its weights are found and an export is a folder of that family.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from mindtrain.config.upstream import set_aside
from mindtrain.errors import Problems

TYPE, ARCHITECTURES = "LlamaConfig", ("LlamaForCausalLM", "ParallelLlamaForCausalLM")
_RUN_AS_LLAMA = ("qwen2", "qwen2_moe", "mixtral")


class Meant(NamedTuple):
    model_type: str
    written: dict[str, Any]
    defaults: dict[str, Any]
    """MindFormers' defaults, where they differ from the family's. A config.json wins over them."""


def meant_by(written: Mapping[str, Any], of_experts: Mapping[str, Any], published: Mapping[str, Any]) -> Meant:
    """`of_experts` is the recipe's `moe_config`, translated."""
    problems = Problems()
    written = {"multiple_of": 256} | set_aside(written, "model.model_config", TYPE, problems)
    problems.raise_any()
    has_qkv_bias = _is_true(written.get("qkv_has_bias"))
    if published.get("model_type") in _RUN_AS_LLAMA:
        model_type = published["model_type"]
    elif of_experts:
        model_type = "qwen2_moe" if has_qkv_bias or of_experts.get("n_shared_experts") else "mixtral"
    else:
        model_type = "qwen2" if has_qkv_bias and not _is_true(written.get("attn_proj_has_bias")) else "llama"
    if not of_experts:
        return Meant(model_type, written, {})

    # Every layer has experts, and they have the MLP's width.
    if model_type == "qwen2_moe" and (width := written.get("intermediate_size")):
        written.setdefault("moe_intermediate_size", of_experts.get("moe_intermediate_size", width))
        written["intermediate_size"] = published.get("intermediate_size", width)
    defaults = {"norm_topk_prob": True, "rope_theta": 10000.0, "rms_norm_eps": 1e-5}
    return Meant(
        model_type,
        written,
        {} if published else defaults | {"attention_bias": False, "use_shared_expert_gating": False},
    )


def _is_true(value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False  # The model's config says what is wrong with it.
