"""Settings under their Hugging Face names, with MindFormers' as other spellings."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from mindtrain.config.decoder_dialects import SPELLINGS, in_our_keys
from mindtrain.config.schema import Count, Fraction, Index, Positive
from mindtrain.layers.attention import AttentionSizes
from mindtrain.layers.rope import RopeScaling
from mindtrain.models.base import SETTINGS_KEY, ModelConfig
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape

DropoutRate = Annotated[Fraction, Field(lt=1)]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_WHICH_LAYERS_SLIDE = ("layer_types", "max_window_layers")
WINDOW_KEYS = ("use_sliding_window", "sliding_window", *_WHICH_LAYERS_SLIDE)


class DecoderConfig(ModelConfig):
    """A family changes some defaults, and says which of the `optional_keys` its class in transformers reads."""

    spellings: ClassVar[dict[str, str]] = ModelConfig.spellings | SPELLINGS
    starting_keys: ClassVar[tuple[str, ...]] = (
        *ModelConfig.starting_keys,
        "use_contiguous_weight_layout_attention",
        "use_interleaved_weight_layout_mlp",
    )
    hugging_face_type: ClassVar[str]
    optional_keys: ClassVar[tuple[str, ...]] = (
        "attention_bias", "attn_proj_has_bias", "mlp_bias", "use_qk_norm", "sandwich_norm", "partial_rotary_factor",
        "rotary_interleaved", "use_sliding_window", *_WHICH_LAYERS_SLIDE,
    )  # fmt: skip
    """The settings that change the maths, and that only some of transformers' classes have."""
    transformers_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    """The further keys that this family's class reads, as it spells them. For the rest it computes our defaults."""
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    """By model_type, what transformers takes for a key that config.json leaves out, where we take something else."""

    hidden_size: Count
    """The width of the hidden states."""
    intermediate_size: Count
    """The width of a dense MLP."""
    num_attention_heads: Count
    """The number of query heads."""
    num_key_value_heads: Count | None = None
    """The number of key and value heads, which groups of query heads share. Unset, each query head has its own."""
    head_dim: Count | None = None
    """The width of a head. Unset, it is `hidden_size` over `num_attention_heads`."""
    hidden_act: Literal["silu", "swiglu"] = "silu"
    """The MLP's activation. Both names mean a gated SiLU."""
    gated_linear_unit: bool = True
    """Only True is accepted, because these MLPs are always gated."""
    rms_norm_eps: Positive = 1e-6
    """The epsilon of every RMSNorm."""
    rope_theta: Positive = 10000.0
    """The base of RoPE's frequencies."""
    rope_scaling: RopeScaling = RopeScaling()
    """How RoPE is stretched to texts longer than those of pretraining."""
    partial_rotary_factor: Annotated[Fraction, Field(gt=0)] = 1.0
    """The share of each head's channels that RoPE rotates."""
    rotary_interleaved: bool = False
    """RoPE pairs each channel with its neighbour, and not with the one half the rotated width away."""
    attention_bias: bool = False
    """Gives the projections of q, k and v a bias."""
    attn_proj_has_bias: bool | None = None
    """Gives attention's output projection a bias. Unset, it has one if q, k and v do."""
    mlp_bias: bool = False
    """Gives the projections of dense MLPs a bias."""
    use_qk_norm: bool = False
    """Applies an RMSNorm to each head of q and k."""
    sandwich_norm: bool = False
    """Also normalises the results of attention and of the MLP, before they join the residual stream."""
    attention_dropout: DropoutRate = 0.0
    """The dropout rate on attention's probabilities."""
    hidden_dropout: DropoutRate = 0.0
    """The dropout rate on the results of attention and of the MLP."""
    fp32_residual_connection: bool = False
    """Keeps the residual stream in float32, and not in `compute_dtype`."""
    tie_word_embeddings: bool = False
    """Uses the embedding table as the output head too."""
    use_sliding_window: bool = False
    """Turns on `sliding_window`."""
    sliding_window: Count | None = None
    """The most tokens that a token attends to, itself included. Unset, there is no window."""
    max_window_layers: Index = 0
    """How many layers, from the first, have no window."""
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    """Says for each layer whether it has the window, in place of `max_window_layers`."""
    use_contiguous_weight_layout_attention: bool = False
    """Whether imported MindFormers weights hold q, k and v one after another, and not grouped by KV head.

    This key and the next exist because the names and shapes are the same either way.
    """
    use_interleaved_weight_layout_mlp: bool = True
    """Whether imported MindFormers weights alternate the rows of the gate and up projections."""

    @classmethod
    def from_recipe(cls, written: dict[str, Any], published: dict[str, Any]) -> dict[str, Any]:
        return in_our_keys(written, published, cls.model_fields["rope_theta"].default)

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        stated = {cls.spellings.get(key, key) for key in published}
        defaults = cls.transformers_defaults.get(str(published.get("model_type")), {})
        values = {key: value for key, value in defaults.items() if key not in stated} | published
        kinds = published.get("layer_types") or []
        if not isinstance(kinds, list) or any(kind not in (_FULL, _SLIDING) for kind in kinds):
            raise ValueError(f"layer_types should list only {_FULL} and {_SLIDING}")
        if _SLIDING in kinds and "layer_types" in cls.transformers_keys:
            values["use_sliding_window"] = True
        # Many folders have these keys from a related family, whose class alone reads them.
        return {key: values[key] for key in values if key not in _WHICH_LAYERS_SLIDE or key in cls.transformers_keys}

    @classmethod
    def fixed_in_transformers(cls) -> dict[str, Any]:
        """Return the optional settings that the family's class does not read, each as that class computes it."""
        read = {cls.spellings.get(key, key) for key in cls.transformers_keys}
        return {key: cls.model_fields[key].default for key in cls.optional_keys if key not in read}

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        ours_alone = {"hidden_dropout": (0,), "fp32_residual_connection": (False,)}
        return {key: (value,) for key, value in cls.fixed_in_transformers().items()} | ours_alone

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
        if (rotated := sizes.rotary_dim or 0) % 2 or not rotated:
            raise ValueError(
                f"head_dim is {sizes.head_dim}, of which {rotated} are rotated, but rotary embedding needs an even size"
            )
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries, for {self.num_hidden_layers} layers")
        return self

    @property
    def attention(self) -> AttentionSizes:
        """What all layers' attention has in common."""
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return AttentionSizes(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            rope_theta=self.rope_theta,
            rope_scaling=self.rope_scaling,
            rotary_dim=int(head_dim * self.partial_rotary_factor),
            rotary_interleaved=self.rotary_interleaved,
            dropout=self.attention_dropout,
            bias=self.attention_bias,
            out_bias=self.attn_proj_has_bias,
            head_norm_eps=self.rms_norm_eps if self.use_qk_norm else None,
        )

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def window_of(self, layer: int) -> int | None:
        if self.layer_types is None:
            return self.window if layer >= self.max_window_layers else None
        return self.window if self.layer_types[layer : layer + 1] == [_SLIDING] else None

    @property
    def sparse_layers(self) -> list[int]:
        return []

    def changes_for_verifying(self, layout: Layout) -> dict[str, Any]:
        return {key: 0.0 for key in ("attention_dropout", "hidden_dropout") if getattr(self, key)}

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

    def structure(self) -> dict[str, Any]:
        """Return what the optional settings come to, by key. Two configs that agree here compute the same."""
        has_dense_layers = len(self.sparse_layers) < self.layer_count
        windows = [self.window_of(layer) for layer in range(self.num_hidden_layers)]
        plain = {"attention_bias", "use_qk_norm", "sandwich_norm", "partial_rotary_factor", "rotary_interleaved"}
        return self.model_dump(include=plain) | {
            "attn_proj_has_bias": self.attention.has_out_bias,
            "mlp_bias": self.mlp_bias and has_dense_layers,
            "sliding_window": windows if len(set(windows)) > 1 else windows[0],
        }

    def for_transformers(self) -> dict[str, Any]:
        """Return the settings as an export would write them, under our keys."""
        kinds = [_SLIDING if self.window_of(layer) else _FULL for layer in range(self.num_hidden_layers)]
        return self.model_dump() | {
            "num_key_value_heads": self.attention.kv_heads,
            "head_dim": self.attention.head_dim,
            "rope_scaling": None if self.rope_scaling.rope_type == "default" else self.rope_scaling.for_transformers(),
            "mlp_bias": self.structure()["mlp_bias"],
            "use_sliding_window": self.window is not None,
            "sliding_window": self.window,
            "layer_types": kinds,
            "max_window_layers": (*kinds, _SLIDING).index(_SLIDING),
        }

    def maths_beyond_shapes(self) -> dict[str, Any]:
        unseen = {
            key: self.structure()[key] for key in ("sliding_window", "partial_rotary_factor", "rotary_interleaved")
        }
        plain = self.model_dump(include={"num_attention_heads", "rms_norm_eps", "rope_theta"})
        return plain | unseen | {"rope_scaling": self.rope_scaling.for_transformers()}

    def length_limits(self) -> dict[str, int]:
        return {"rope_scaling": longest} if (longest := self.rope_scaling.longest_exact) else {}

    @property
    def stated_positions(self) -> int | None:
        return self.max_position_embeddings

    @property
    def position_limit(self) -> int | None:
        """Dynamic scaling has a limit of its own, in `length_limits`."""
        stated, scaling = self.stated_positions, self.rope_scaling
        return scaling.stretched(stated) if stated and not scaling.longest_exact else None

    def how_to_extend(self, length: int) -> str:
        scaling, stated = self.rope_scaling, self.stated_positions or length
        restate = f"set {SETTINGS_KEY}.max_position_embeddings to {length}"
        if scaling.rope_type == "llama3":
            return f"{restate} to train the positions that it has never seen."
        kind = "linear" if scaling.rope_type == "linear" else "yarn"
        original = (scaling.original_max_position_embeddings or stated) if scaling.rope_type == "yarn" else stated
        wider = {"rope_type": kind, "factor": math.ceil(length / original)}
        if kind == "yarn":
            wider["original_max_position_embeddings"] = original
        # The recipe's mapping replaces the one in config.json, so the advice repeats the rest of that.
        kept = scaling.model_dump(exclude_defaults=True) if scaling.rope_type == kind else {}
        keys = ", ".join(f"{key}: {value}" for key, value in (kept | wider).items())
        return (
            f"stretch them with --{SETTINGS_KEY}.rope_scaling '{{{keys}}}'. "
            f"To train new positions with no such scaling, as with a larger rope_theta, {restate}."
        )

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        found = layout.indivisible(self.sizes_split_by_mp(layout), self.attention.heads, bool(self.sparse_layers))
        if (longest := self.rope_scaling.longest_exact) and longest < rows.seq_length:
            found.append(
                f"{SETTINGS_KEY}.rope_scaling: dynamic scaling is supported up to the model's {longest} positions, "
                f"but seq_length is {rows.seq_length}. Lower seq_length, or give a fixed scaling such as yarn."
            )
        return found
