"""What the trainer needs from any model and its config."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from mindspore import Tensor, nn
from pydantic import Field

from mindtrain.config.generation import GenerationKeys
from mindtrain.config.schema import Count, Dtype, Integer, NonNegative
from mindtrain.models.adaptation import Adaptation
from mindtrain.models.sizes import COMMON_SIZES, SizeChange, changed_sizes
from mindtrain.models.weight_table import WeightTable
from mindtrain.parallel.layout import Layout
from mindtrain.rows import IGNORED, RowShape

SETTINGS_KEY = "model.model_config"


class ModelConfig(GenerationKeys):
    spellings: ClassVar[dict[str, str]] = {
        "param_init_type": "params_dtype",
        "layernorm_compute_type": "layernorm_compute_dtype",
        "softmax_compute_type": "softmax_compute_dtype",
        "num_layers": "num_hidden_layers",
    }
    architecture: ClassVar[str]
    """The registered name of the model class to build when the recipe has no `arch`."""
    other_architectures: ClassVar[tuple[str, ...]] = ()
    """The other built-in models that take this config."""
    same_maths_as: ClassVar[tuple[str, ...]] = ()
    """Other values of transformers' model_type that a recipe may read with this config."""
    comes_with_code: ClassVar[bool] = False
    """Whether the publisher's folders name a copy of the family's standard class in their `auto_map`."""
    fine_tuning_defaults: ClassVar[dict[str, Any]] = {}
    """The settings whose default is another under `run_mode: finetune`."""
    lacking_keys: ClassVar[dict[str, Any]] = {"pruned_heads": {}, "is_causal": True}
    """Keys of a config.json that change the maths and have no setting here, each with the value that we compute."""
    size_keys: ClassVar[tuple[str, ...]] = COMMON_SIZES
    """The settings that decide the model's size. A report says where these contradict the pretrained config.json."""
    file_keys: ClassVar[tuple[str, ...]] = ("checkpoint_name_or_path", "ignore_tensors")
    """The settings that choose what a run reads. Only a recipe may give them, and never a config.json."""
    starting_keys: ClassVar[tuple[str, ...]] = ("initializer_range",)
    """The other settings that only affect the starting weights. A resumed run may change these and `file_keys`."""
    lighter_settings: ClassVar[dict[str, Any]] = {}
    """Settings with which fewer weights train. `check` suggests them for a job that does not fit."""
    image_processor: ClassVar[str] = ""
    """For a model that takes images, the registered template that prepares them if the recipe names none."""

    vocab_size: Count
    """The number of tokens in the vocabulary."""
    num_hidden_layers: Count
    """The number of transformer layers."""
    seq_length: Count | None = None
    """The tokens in a row. If the data's loader or handlers give it too, the two must agree."""
    max_position_embeddings: Count | None = Field(None, exclude=True)
    """The positions of a model with RoPE. A longer row is refused, unless `rope_scaling` stretches them that far.

    It changes no result, so a checkpoint does not record it.
    """
    ignore_token_id: Integer = IGNORED
    """The label that marks, in tokenised data, a token that is not trained on."""
    initializer_range: NonNegative = 0.02
    """The standard deviation of random starting weights."""
    checkpoint_name_or_path: str = ""
    """The weights to start from, if `load_checkpoint` is empty."""
    ignore_tensors: list[re.Pattern[str]] = Field([], exclude=True)
    """Regular expressions for the names of tensors in imported files that are to be left unread.

    They are no part of the model, so a checkpoint does not record them.
    """
    offset: Integer | list[Integer] | list[list[Integer]] = 0
    """The layers that each pipeline stage gets beyond an even share. A single number is for all but the last."""
    pp_interleave_num: Count | None = None
    """The separate chunks of layers that each pipeline stage holds. More of them shorten the pipeline's idle time."""
    use_flash_attention: bool = True
    """Uses Ascend's fused attention kernel where it applies. False computes the whole matrix of scores."""

    compute_dtype: Dtype = "bfloat16"
    """The dtype of matmuls and activations. Weights are always updated in float32, and a CPU computes in it."""
    layernorm_compute_dtype: Dtype = "float32"
    """The dtype of the norms' gains. The fused RMSNorm always computes in float32."""
    softmax_compute_dtype: Dtype = "float32"
    """The dtype of attention's softmax, where flash attention is not used."""
    rotary_dtype: Dtype = "float32"
    """The dtype in which rotary position embedding (RoPE) is applied."""
    router_dense_type: Dtype = "float32"
    """The dtype of the router's matmul, in a mixture of experts."""
    embedding_init_type: Dtype = "float32"
    """The dtype of the embedding tables on the device, and so of their gradients."""
    params_dtype: Dtype = "float32"
    """The dtype of exported weights. It does not affect training."""

    @classmethod
    def from_nested(cls, published: dict[str, Any], written: dict[str, Any]) -> "ModelConfig | None":
        """A model of several parts reads its nested config.json and recipe keys here. Any other returns None."""
        return None

    @classmethod
    def from_recipe(cls, written: dict[str, Any], published: dict[str, Any]) -> dict[str, Any]:
        """Return a recipe's `model_config` in this class's keys, given the config.json that it will be laid over."""
        return written

    @classmethod
    def from_transformers(cls, published: dict[str, Any], written: set[str]) -> dict[str, Any]:
        """Return a config.json with what transformers would infer from it, or raise a ValueError that names a key.

        `written` are the keys that the recipe settles itself.
        """
        return published

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        """Return our settings that transformers lacks for this config.json, each with the values that it computes."""
        return {}

    @property
    def lookahead_layers(self) -> int:
        """How many layers follow the last, to learn the tokens after the next one. Prediction does without them."""
        return 0

    @property
    def layer_count(self) -> int:
        """How many layers a pipeline shares out."""
        return self.num_hidden_layers + self.lookahead_layers

    def size_changes(self, published: dict[str, Any]) -> list[SizeChange]:
        """Return the sizes in which this config contradicts a config.json."""
        return changed_sizes(self, published.get("text_config") or published, self.size_keys)

    def maths_beyond_shapes(self) -> dict[str, Any]:
        """Return the settings that change what the weights compute, and that their shapes do not show."""
        return {}

    def length_limits(self) -> dict[str, int]:
        """Return the most tokens for which this model is computed exactly, under each key that sets such a limit."""
        return {}

    @property
    def position_limit(self) -> int | None:
        """The longest row that the model has positions for. ALiBi has no such limit."""
        return None

    @property
    def longest_row(self) -> int | None:
        """The longest row that the model has positions for, and is computed exactly on, if there is a limit."""
        return min(filter(None, (self.position_limit, *self.length_limits().values())), default=None)

    def how_to_extend(self, length: int) -> str:
        """Say how a recipe gives the model positions for rows of `length`, to follow the words "Lower it, or"."""
        return "choose a model that has more."

    def problems(self, layout: Layout, rows: RowShape) -> list[str]:
        """Say what stops this model from running on `layout` with these rows."""
        return []

    def changes_for_verifying(self, layout: Layout) -> dict[str, Any]:
        """Return the settings that `verify` must change, for the fused job and one device to compute the same."""
        return {}

    def changes_for_prediction(self) -> dict[str, Any]:
        """Return the settings, other than dropout, that only make sense in training."""
        return {}

    def array_files(self) -> dict[str, tuple[str, Path]]:
        """Return the weights that start from a .npy file, each with the key that asks for that."""
        return {}

    def changes_from(self, pretrained: "ModelConfig") -> list[str]:
        """Say how this config makes the pretrained weights compute something else."""
        return []


@dataclass(frozen=True)
class Figure:
    """A quantity that a model reports. The loss is the sum of each figure times its weight."""

    name: str
    weight: float
    reported_per: float = 1.0
    """The logs divide the figure by this."""


class Model(nn.Cell):
    """Most models extend `LanguageModel`, and leave the loss to a task.

    One that computes its own writes `construct`. That takes a batch's columns, and returns each rank's share of each
    figure, as [ranks in a stage, figures]. It may also write `evaluation_report`, which takes their means in a list.
    """

    figures: tuple[Figure, ...]
    weight_table: WeightTable
    ignored_tensors: tuple[re.Pattern[str], ...] = ()
    replaced_weights: tuple[str, ...] = ()
    """The weights of a language model that this model does without, when it starts from one."""
    adaptation = Adaptation()
    fixed_task: ClassVar[str | None] = None
    """The type of task, for a model whose name in recipes already says which is meant."""
    takes_images: ClassVar[bool] = False

    def sections(self) -> tuple[list[nn.Cell], list[nn.Cell], list[nn.Cell]]:
        """Return the cells of the first pipeline stage, the layers to share out, and the cells of the last."""
        raise NotImplementedError

    def beside_layers(self) -> list[nn.Cell]:
        """Return a weightless cell for each layer, or none: what runs on its stage, but outside of its graph."""
        return []

    def predict(self, *columns: Tensor) -> Tensor:
        """Take the columns of `Prompts`, and return each row's next-token logits, or its score."""
        raise NotImplementedError
