"""Our causal language models in MindFormers' registry, for its own Trainer to build.

Their names there start with `Mindtrain`, since that registry would silently replace its own classes of the same name.
"""

import inspect
from typing import Any

import mindspore as ms
from mindformers import PretrainedConfig, PreTrainedModel
from mindformers.tools.register import MindFormerModuleType, MindFormerRegister
from mindspore import Tensor, communication

from mindtrain import internals, registry
from mindtrain.checkpoint import mindformers_trainer
from mindtrain.checkpoint.choosing import starting_weights
from mindtrain.compat.importing import restore_logging
from mindtrain.compat.their_columns import TheirColumns
from mindtrain.config.parallelism import Degrees, Recompute
from mindtrain.config.schema import parse
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.base import name_weights, stated_within
from mindtrain.layers.weights import stored_name
from mindtrain.models.base import SETTINGS_KEY, Model
from mindtrain.models.language_model import LanguageModel
from mindtrain.models.selection import choose_model
from mindtrain.parallel.layout import plan_layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.parallel.slices import whole
from mindtrain.rows import Batch, RowShape
from mindtrain.tasks.building import build_network, has_own_loss
from mindtrain.tasks.network import TaskNetwork

PREFIX = "Mindtrain"
_DOCUMENTS_A_ROW = 128
# What their Trainer adds to a model's settings.
_FROM_TRAINER = (
    "parallel_config", "moe_config", "dataset_config", "calculate_per_token_loss", "batch_size",
    "use_eod_attn_mask_compression", "disable_lazy_inline",
)  # fmt: skip


class RegisteredConfig(PretrainedConfig):
    our_type: str

    def __init__(self, **keys: Any) -> None:
        super().__init__(**keys)
        self.settings = {key: value for key, value in keys.items() if key not in _FROM_TRAINER}


class RegisteredModel(PreTrainedModel):
    our_type: str

    def __init__(self, config: RegisteredConfig) -> None:
        super().__init__(config, auto_prefix=True)
        recipe = _recipe(config, self.our_type)
        choice, on_ascend = choose_model(recipe), recipe.context.device_target == "Ascend"
        if recipe.pet_config:
            raise InputError("pet_config: MindFormers' Trainer cannot train our adapters. Use `mindtrain run`.")
        if choice.config.seq_length is None:
            raise InputError(f"{SETTINGS_KEY}.seq_length: this key is required.")
        columns = (getattr(config, "dataset_config", None) or {}).get("input_columns") or ()
        length, is_packed = choice.config.seq_length, "position_ids" in columns
        rows = RowShape(length, min(length, _DOCUMENTS_A_ROW) if is_packed else 1)
        layout = plan_layout(recipe, None)
        mesh = Mesh(layout, communication.get_rank() if layout.partitioned else 0)
        kernels = KernelChoice(internals.ascend_chip() if on_ascend else None, choice.config.use_flash_attention)
        model = build_network(recipe, choice, mesh, kernels, rows)
        if any(stated_within(model, "state_figures")):
            raise InputError(
                f"model.arch.type: {self.our_type} has state that MindFormers' Trainer would never update. "
                "Use `mindtrain run`."
            )
        weights = starting_weights(recipe, choice, model)
        # Their Trainer takes whole weights, and leaves the slicing to the compiler.
        for weight in model.get_parameters():
            weight.set_data(Tensor(weights.read(stored_name(weight), whole(weight.spec.shape)), weight.dtype))
        self.columns = TheirColumns(mesh, length, choice.config.ignore_token_id, [f.weight for f in model.figures])
        self.network, self.column_names = model, model.columns if isinstance(model, TaskNetwork) else Batch._fields
        name_weights(model.backbone, mindformers_trainer.PREFIX)

    def construct(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        actual_seq_len: Tensor | None = None,
    ) -> Tensor:
        """The last two say again what the positions say."""
        batch = self.columns(input_ids, labels, loss_mask, position_ids)
        return self.columns.loss(self.network(*[batch[name] for name in self.column_names]))


def _recipe(config: RegisteredConfig, architecture: str) -> Recipe:
    theirs = config.parallel_config
    is_partitioned = ms.get_auto_parallel_context("parallel_mode") in ("semi_auto_parallel", "auto_parallel")
    degrees = {key: getattr(theirs, key, None) for key in Degrees.model_fields} if is_partitioned else {}
    if (degrees.get("pipeline_stage") or 1) > 1:
        raise InputError(
            "parallel_config.pipeline_stage: under MindFormers' Trainer it must be 1. Use `mindtrain run`."
        )
    if getattr(config, "calculate_per_token_loss", False):
        raise InputError("calculate_per_token_loss: under MindFormers' Trainer it must be False. Use `mindtrain run`.")
    settings = dict(config.settings)
    values = {
        "pretrained_model_dir": settings.pop("pretrained_model_dir", ""),
        "seed": ms.get_seed() or 0,
        "model": {"arch": {"type": architecture}, "model_config": settings | {"type": config.our_type}},
        "context": {"device_target": ms.get_context("device_target")},
        "runner_config": {"batch_size": getattr(config, "batch_size", None) or _batch_size(config, degrees)},
        "use_parallel": is_partitioned,
        "parallel_config": degrees,
        "recompute_config": {key: getattr(theirs.recompute, key, None) for key in Recompute.model_fields},
    }
    return parse(Recipe, values)


def _batch_size(config: RegisteredConfig, degrees: dict[str, Any]) -> int:
    """Their Trainer passes no batch size when it will load a checkpoint. The dataset's is a whole step's."""
    rows = (getattr(config, "dataset_config", None) or {}).get("batch_size") or 1
    return rows // degrees["data_parallel"] if degrees and ms.get_auto_parallel_context("full_batch") else rows


def _is_causal(model: type[Model]) -> bool:
    if has_own_loss(model):
        columns = list(inspect.signature(model.construct).parameters)[1:]
        return columns[:2] == list(Batch._fields[:2]) and len(columns) == len(Batch._fields)
    return issubclass(model, LanguageModel) and not (model.extra_columns or model.fixed_task)


def register_models() -> dict[str, str]:
    restore_logging()
    registered = {}
    for config in dict.fromkeys(registry.registered("config").values()):
        name: str = getattr(config, "architecture", "")
        model = registry.registered("model").get(name)
        if model is not None and _is_causal(model):
            config_name = registry.name_of("config", config)
            for base, ours, kind in (
                (RegisteredConfig, config_name, MindFormerModuleType.CONFIG),
                (RegisteredModel, name, MindFormerModuleType.MODELS),
            ):
                MindFormerRegister.register_cls(type(PREFIX + ours, (base,), {"our_type": ours}), kind)
            registered[PREFIX + config_name] = PREFIX + name
    return registered
