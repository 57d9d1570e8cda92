"""`swap_config`: which layers have the host keep their activations until the backward pass."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, field_validator

from mindtrain.config.schema import Index, Section

WHOLE_LAYER = ""
_PARTS = {
    "attention": (
        "self_attention",
        "flash_attention",
        "attention.flash_attention",
        "self_attention.core_attention",
        "self_attention.core_attention.flash_attention",
    ),
    "mlp": ("feed_forward",),
    "attention_norm": ("input_layernorm",),
    "mlp_norm": ("ffn_norm", "pre_mlp_layernorm"),
}
"""The parts of a block, each with the names that MindFormers' blocks have for it or for its kernel."""


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Layers = Annotated[bool | list[Index], BeforeValidator(lambda value: [value] if type(value) is int else value)]
# MindSpore's "Auto" is one operator.
_Prefetch = Annotated[Index, BeforeValidator(lambda value: 1 if value == "Auto" else value)]


def _parts_matching(pattern: str) -> list[str]:
    return [part for part, others in _PARTS.items() if any(re.fullmatch(pattern, name) for name in (part, *others))]


class LayerSwap(Section):
    layers: _Layers = True
    """The layers that this entry is for: True for all, or their numbers in the whole model, from 0."""
    backward_prefetch: _Prefetch | None = None
    """How many operators before its use a tensor starts back to the card. Unset, it is `default_prefetch`."""

    @property
    def parts(self) -> list[str]:
        return [WHOLE_LAYER]

    def includes(self, layer: int) -> bool:
        return self.layers if isinstance(self.layers, bool) else layer in self.layers


class OpSwap(LayerSwap):
    op_name: Annotated[list[str], BeforeValidator(_as_list)]
    """Regular expressions that choose among the parts `attention`, `mlp`, `attention_norm` and `mlp_norm`."""

    @field_validator("op_name")
    @classmethod
    def _known(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                parts = _parts_matching(pattern)
            except re.error as error:
                raise ValueError(f"should be a regular expression, but '{pattern}' is not one: {error}") from None
            if not parts:
                raise ValueError(f"should match one of {', '.join(_PARTS)}, which '{pattern}' does not")
        return patterns

    @property
    def parts(self) -> list[str]:
        return [part for pattern in self.op_name for part in _parts_matching(pattern)]


class Swap(Section):
    swap: bool = False
    """Turns the offload on. With neither list below, it takes every layer's attention."""
    default_prefetch: _Prefetch = 1
    """The `backward_prefetch` of an entry that has none. More hides more of the copy, and takes more memory."""
    layer_swap: Annotated[list[LayerSwap], BeforeValidator(_as_list)] = []
    """The whole layers to offload."""
    op_swap: Annotated[list[OpSwap], BeforeValidator(_as_list)] = []
    """The parts of layers to offload."""

    def parts_of(self, layer: int) -> dict[str, int]:
        """Return the offloaded parts of a layer, each with its prefetch. Of two that overlap, the later one holds."""
        rules = [*self.layer_swap, *self.op_swap] or [OpSwap(op_name=["attention"])]
        return {
            part: self.default_prefetch if rule.backward_prefetch is None else rule.backward_prefetch
            for rule in rules
            if self.swap and rule.includes(layer)
            for part in rule.parts
        }
