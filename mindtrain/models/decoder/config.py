"""Settings under their Hugging Face names, with MindFormers' as other spellings."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from mindtrain.config.schema import Count, Fraction, Positive
from mindtrain.layers.attention import AttentionSizes
from mindtrain.layers.rope import RopeScaling
from mindtrain.models.base import SETTINGS_KEY, ModelConfig
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape


class DecoderConfig(ModelConfig):
    spellings: ClassVar[dict[str, str]] = ModelConfig.spellings | {
        "num_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "theta": "rope_theta",
    }
    starting_keys: ClassVar[tuple[str, ...]] = (
        *ModelConfig.starting_keys,
        "use_contiguous_weight_layout_attention",
        "use_interleaved_weight_layout_mlp",
    )
    hugging_face_type: ClassVar[str]
    norms_heads: ClassVar[bool] = False
    lacking_keys: ClassVar[dict[str, Any]] = ModelConfig.lacking_keys | {"partial_rotary_factor": 1.0}
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    """By model_type, what transformers takes for a key that config.json leaves out, where we take something else."""

    hidden_size: Count
    intermediate_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swiglu"] = "silu"
    gated_linear_unit: bool = True
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling = RopeScaling()
    attention_bias: bool = False
    attention_dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    # How MindFormers ordered the rows of its fused weights. The names and shapes are the same either way.
    use_contiguous_weight_layout_attention: bool = False
    use_interleaved_weight_layout_mlp: bool = True

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        stated = {cls.spellings.get(key, key) for key in published}
        defaults = cls.transformers_defaults.get(str(published.get("model_type")), {})
        values = {key: value for key, value in defaults.items() if key not in stated} | published
        kinds = published.get("layer_types") or []
        if not isinstance(kinds, list) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise ValueError("layer_types should list only full_attention and sliding_attention")
        if "sliding_attention" in kinds:
            values["use_sliding_window"] = True
        return values

    @field_validator("rope_scaling")
    @classmethod
    def _names_its_kind(cls, scaling: RopeScaling) -> RopeScaling:
        if scaling.factor != 1 and "rope_type" not in scaling.model_fields_set:
            raise ValueError("a factor needs a rope_type")
        return scaling

    @field_validator("gated_linear_unit")
    @classmethod
    def _is_gated(cls, gated: bool) -> bool:
        if not gated:
            raise ValueError("this model's MLPs are always gated")
        return gated

    @model_validator(mode="after")
    def _heads_agree(self) -> "DecoderConfig":
        sizes = self.attention
        if sizes.heads % sizes.kv_heads:
            raise ValueError(f"num_key_value_heads {sizes.kv_heads} does not divide num_attention_heads {sizes.heads}")
        if sizes.head_dim % 2 or not sizes.head_dim:
            raise ValueError(f"head_dim is {sizes.head_dim}, but rotary embedding needs an even size")
        return self

    @property
    def attention(self) -> AttentionSizes:
        return AttentionSizes(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            rope_theta=self.rope_theta,
            rope_scaling=self.rope_scaling,
            dropout=self.attention_dropout,
            bias=self.attention_bias,
            head_norm_eps=self.rms_norm_eps if self.norms_heads else None,
        )

    @property
    def sparse_layers(self) -> list[int]:
        return []

    def changes_for_verifying(self, layout: Layout) -> dict[str, Any]:
        return {"attention_dropout": 0.0} if self.attention_dropout else {}

    def kv_sizes_split_by_mp(self, layout: Layout) -> dict[str, int]:
        """Several ranks may share a KV head, and then each projects a part of it."""
        sizes = self.attention
        if layout.mp > sizes.kv_heads and layout.mp % sizes.kv_heads == 0:
            return {"num_key_value_heads x head_dim, which is": sizes.kv_heads * sizes.head_dim}
        return {"num_key_value_heads": sizes.kv_heads}

    def sizes_split_by_mp(self, layout: Layout) -> dict[str, int]:
        return {
            "num_attention_heads": self.attention.heads,
            **self.kv_sizes_split_by_mp(layout),
            "intermediate_size": self.intermediate_size,
        }

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def maths_beyond_shapes(self) -> dict[str, Any]:
        return self.model_dump(include={"num_attention_heads", "rms_norm_eps", "rope_theta"}) | {
            "rope_scaling": self.rope_scaling.for_transformers(),
            "sliding_window": self.window,
        }

    def length_limits(self) -> dict[str, int]:
        limits = {"sliding_window": self.window, "rope_scaling": self.rope_scaling.longest_exact}
        return {key: limit for key, limit in limits.items() if limit}

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        found = layout.indivisible(self.sizes_split_by_mp(layout), self.attention.heads, bool(self.sparse_layers))
        if (longest := self.rope_scaling.longest_exact) and longest < rows.seq_length:
            found.append(
                f"{SETTINGS_KEY}.rope_scaling: dynamic scaling is supported up to the model's {longest} positions, "
                f"but seq_length is {rows.seq_length}. Lower seq_length, or give a fixed scaling such as yarn."
            )
        if self.window and self.window < rows.seq_length:
            found.append(
                f"{SETTINGS_KEY}.sliding_window: a window shorter than seq_length is not supported. "
                f"Lower seq_length to {self.window}."
            )
        return found
