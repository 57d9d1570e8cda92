"""PanGu-alpha's settings. Those about the layout are moved to their own sections as a recipe loads."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from mindtrain.config.schema import Count, Dtype, Index
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.models.gpt.config import DropoutRate, GptConfig
from mindtrain.models.pangu.attention import PanguAttentionSizes
from mindtrain.registry import register

_ARGUMENTS = (
    "data_parallel_num", "model_parallel_num", "batch_size", "seq_length", "vocab_size", "embedding_size",
    "num_layers", "num_heads", "expand_ratio", "post_layernorm_residual", "dropout_rate", "compute_dtype", "use_past",
    "word_emb_dp", "stage_num", "eod_reset", "micro_size", "load_ckpt_path", "use_top_query_attention",
    "param_init_type", "mask_layerWithHead_config",
)  # fmt: skip
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_GPT2_DROPOUTS = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
_MINDFORMERS_DROPOUTS = ("embedding_dropout_prob", "hidden_dropout_rate", "attention_dropout_rate")


@register("config", "PANGUALPHAConfig", "PanguAlphaConfig", "pangu_alpha")
class PANGUALPHAConfig(GptConfig):
    spellings: ClassVar[dict[str, str]] = GptConfig.spellings | {
        "embedding_size": "hidden_size",
        "n_embd": "hidden_size",
        "activation_function": "hidden_act",
        "resid_pdrop": "dropout_rate",
        **dict.fromkeys(_MINDFORMERS_DROPOUTS, "dropout_rate"),
    }
    architecture: ClassVar[str] = "PanguAlphaForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ("PanguAlphaHeadModel", "PanguAlphaPromptTextClassificationModel")
    dropout_keys: ClassVar[tuple[str, ...]] = ("dropout_rate",)
    size_keys: ClassVar[tuple[str, ...]] = (*GptConfig.size_keys, "n_positions")
    file_keys: ClassVar[tuple[str, ...]] = (*GptConfig.file_keys, "load_ckpt_path")
    lacking_keys: ClassVar[dict[str, Any]] = GptConfig.lacking_keys | {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }

    data_parallel_num: Count | None = None
    """Stands for `parallel_config.data_parallel`."""
    model_parallel_num: Count | None = None
    """Stands for `parallel_config.model_parallel`."""
    batch_size: Count | None = None
    """Stands for `runner_config.batch_size`. If `type: PanguAlphaConfig` has both, it is `predict_batch_size`."""
    stage_num: Count | None = None
    """Stands for `parallel_config.pipeline_stage`."""
    micro_size: Count | None = None
    """Stands for `parallel_config.micro_batch_num`."""
    word_emb_dp: bool | None = None
    """Stands for `parallel_config.vocab_emb_dp`."""

    seq_length: Count = 1024
    n_positions: Count | None = None
    """The rows of the position tables. Unset, it is `seq_length`."""
    vocab_size: Count = 40000
    hidden_size: Count = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    ffn_hidden_size: Count | None = Field(None, exclude=True)
    """The MLP's width, in place of `expand_ratio`. It must be a multiple of `hidden_size`."""
    dropout_rate: DropoutRate = 0.1
    """The dropout rate on the input, on attention's probabilities, and on the results of attention and the MLP."""
    compute_dtype: Dtype = "float16"
    eod_reset: bool = True
    """Restarts positions and attention after each end-of-document token."""
    load_ckpt_path: str = ""
    """A folder of `.npy` files that the word, position and top-query tables start from."""
    use_top_query_attention: bool = True
    """Has the last layer take its queries from a table of positions. Without that, the model is GPT-2."""
    final_norm: Literal["before_top_query", "after_top_query"] = "before_top_query"
    """Whether the final LayerNorm comes before or after the top-query layer."""
    mask_layerWithHead_config: dict[Index, list[Index]] = {}
    """Maps a layer to the heads whose output is zeroed, both counted from 0, as in `{0: [1, 3]}`."""
    num_labels: Count | None = Field(None, exclude=True)
    """The choices that a question has in prompt classification.

    It is no part of the model, so no checkpoint records it.
    """

    def __init__(self, /, *arguments: Any, **keys: Any) -> None:
        """Takes its arguments by name, or in the order in which it prints them."""
        if len(arguments) > len(_ARGUMENTS):
            raise TypeError(f"PANGUALPHAConfig takes at most {len(_ARGUMENTS)} positional arguments.")
        super().__init__(**dict(zip(_ARGUMENTS, arguments)), **keys)

    def __getattr__(self, name: str) -> Any:
        return getattr(self, self.spellings[name]) if name in self.spellings else super().__getattr__(name)  # type: ignore[misc]

    def __str__(self) -> str:
        values = {name: getattr(self, name) for name in (*_ARGUMENTS, "hidden_act", "final_norm")}
        lines = (
            f"  {name}: {'as the recipe says' if value is None else repr(value)}" for name, value in values.items()
        )
        return "\n".join([type(self).__name__, *lines])

    @classmethod
    def respell(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """MindFormers has three dropout rates, and leaves one that is not written at 0.1. Here there is one for all."""
        written = {key: values[key] for key in _MINDFORMERS_DROPOUTS if values.get(key) is not None}
        if written and len({str(written.get(key, 0.1)).removesuffix(".0") for key in _MINDFORMERS_DROPOUTS}) > 1:
            raise ValueError(
                f"{', '.join(_MINDFORMERS_DROPOUTS)} differ, but there is one rate for all. Make them equal"
            )
        return super().respell(values)

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        if published.get("model_type") != "gpt2":
            return published
        values = {"vocab_size": 50257, "n_positions": 1024} | published
        if (activation := values.get("activation_function")) in _TANH_GELUS:
            values["activation_function"] = "gelu_new"
        elif activation == "gelu" and "hidden_act" not in written:
            raise ValueError(
                "activation_function gelu is the exact GELU, and only the tanh form is supported. "
                f"To use that, set {SETTINGS_KEY}.hidden_act to gelu_new"
            )
        rates = [values.get(key, 0.1) for key in _GPT2_DROPOUTS]
        if rates.count(rates[0]) < len(rates) and "dropout_rate" not in written:
            raise ValueError(
                f"{', '.join(_GPT2_DROPOUTS)} differ, but there is one rate for all. Set {SETTINGS_KEY}.dropout_rate"
            )
        size, width = values.get("n_embd", 768), values.get("n_inner")
        if isinstance(size, int) and isinstance(width, int) and size > 0:
            if width % size:
                raise ValueError(f"n_inner {width} should be a multiple of n_embd {size}")
            values["expand_ratio"] = width // size
        return values

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        own: dict[str, tuple[Any, ...]] = {"use_top_query_attention": (False,), "post_layernorm_residual": (False,)}
        return own | {"mask_layerWithHead_config": ({},)} if published.get("model_type") == "gpt2" else {}

    @model_validator(mode="before")
    @classmethod
    def _fills_its_positions(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("n_positions") and not values.get("seq_length"):
            return values | {"seq_length": values["n_positions"]}
        return values

    @model_validator(mode="before")
    @classmethod
    def _width_as_ratio(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not str(values.get("ffn_hidden_size")).isdecimal():
            return values
        own = cls.respell(values)
        width, size = (
            int(own["ffn_hidden_size"]),
            str(own.get("hidden_size") or cls.model_fields["hidden_size"].default),
        )
        if not (size.isdecimal() and int(size) and width):
            return values  # The key's own check reports this.
        if width % int(size):
            raise ValueError(f"ffn_hidden_size {width} should be a multiple of hidden_size {size}")
        if str(ratio := own.get("expand_ratio") or width // int(size)) != str(width // int(size)):
            raise ValueError(f"ffn_hidden_size {width} is not expand_ratio {ratio} x hidden_size {size}")
        return values | {"expand_ratio": width // int(size)}

    @field_validator("compute_dtype", "params_dtype", mode="before")
    @classmethod
    def _named_dtype(cls, dtype: Any) -> str:
        """A script may pass MindSpore's own dtype."""
        return str(dtype).lower()

    @model_validator(mode="after")
    def _masks_real_heads(self) -> "PANGUALPHAConfig":
        for layer, heads in self.mask_layerWithHead_config.items():
            if layer >= self.num_hidden_layers or max(heads, default=0) >= self.num_attention_heads:
                raise ValueError(
                    f"mask_layerWithHead_config names heads {heads} of layer {layer}, but there are "
                    f"{self.num_hidden_layers} layers of {self.num_attention_heads} heads, both counted from 0"
                )
        return self

    @property
    def positions(self) -> int:
        return self.n_positions or self.seq_length

    def attention_of(self, layer: int) -> PanguAttentionSizes:
        return PanguAttentionSizes(
            **self.attention_sizes,
            dropout=self.dropout_rate,
            separate_queries=self.use_top_query_attention and layer == self.num_hidden_layers - 1,
            masked_heads=tuple(self.mask_layerWithHead_config.get(layer, ())),
            qkv_std=self.initializer_range / 2,
            out_std=self.initializer_range / math.sqrt(2 * self.num_hidden_layers),
        )

    def maths_beyond_shapes(self) -> dict[str, Any]:
        return super().maths_beyond_shapes() | ({"final_norm": self.final_norm} if self.use_top_query_attention else {})

    def array_files(self) -> dict[str, tuple[str, Path]]:
        tables = {"embedding.weight": "word_embedding", "position_embedding.weight": "position_embedding"}
        if self.use_top_query_attention:
            tables["query_embedding.weight"] = "top_query_embedding"
        key, folder = f"{SETTINGS_KEY}.load_ckpt_path", Path(self.load_ckpt_path).expanduser()
        return {name: (key, folder / f"{stem}.npy") for name, stem in tables.items() if self.load_ckpt_path}

    @property
    def position_limit(self) -> int:
        return self.positions

    def how_to_extend(self, length: int) -> str:
        return f"set {SETTINGS_KEY}.n_positions to {length} and train from scratch: a learned table cannot stretch."


@register("config", "GPT2Config", "gpt2")
class GPT2Config(PANGUALPHAConfig):
    """GPT-2 is PanGu-alpha without the top-query layer."""

    use_top_query_attention: bool = False
    eod_reset: bool = False
