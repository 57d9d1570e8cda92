"""From a model and a data file to the keys of a recipe, each with the reason for its value."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mindtrain import limits
from mindtrain.config.overrides import apply_override
from mindtrain.config.recipe import recipe_from
from mindtrain.config.sections import Recipe
from mindtrain.config.spellings import translated_override
from mindtrain.data.text_for_tokens import INSTRUCTIONS, PAIRS, RUNNING_TEXT
from mindtrain.errors import InputError
from mindtrain.models.selection import ModelChoice
from mindtrain.parallel.cards import chip_family
from mindtrain.parallel.layout import as_written
from mindtrain.planning.default_recipe import asks_for_lora, names_an_adapter, text_model
from mindtrain.planning.finetuning import choices
from mindtrain.planning.finetuning.choices import Bounds, Rows
from mindtrain.planning.finetuning.placing import ACCUMULATION, BATCH, MICRO_BATCHES, layout_keys, require_fit
from mindtrain.planning.finetuning.survey import LOADER, PACKER, Survey, is_packer, kind_of, survey
from mindtrain.planning.fit import CPU
from mindtrain.training.datasets import EVAL, TRAIN

_HANDLERS, _SPLIT = f"{LOADER}.handler", f"{TRAIN}.validation_split"
_NAME_OTHER_DATA = (f"{TRAIN}.mix", f"{LOADER}.type", f"{LOADER}.data_files")
_NEED_EVALUATION = ("keep_best", "early_stopping", "metric", "eval_samples", "eval_callbacks")
_TEXT_COUNTED_IN = 32
_LORA = {"pet_type": "lora", "lora_rank": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_ORDER = (
    "run_mode", "pretrained_model_dir", "output_dir", "seq_length", "task", "pet_config", TRAIN, EVAL,
    "eval_step_interval", "runner_config", "lr_schedule", "runner_wrapper", "context", "model", "use_parallel",
    "parallel_config", "parallel", "recompute_config",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    """What the user has asked for. `overrides` win over every choice."""

    model: str
    data: str
    output_dir: str
    device_target: str
    devices: int
    chip: str
    overrides: Mapping[str, Any]
    lora: bool = False
    packing: bool | None = None
    global_batch: int | None = None
    write_only: bool = False


class Draft:
    """A recipe as it is chosen, key by key. `local` fetches whatever it names in a bucket."""

    def __init__(self, request: Request, local: Callable[[Recipe], Recipe]) -> None:
        self.request, self._local = request, local
        self._chosen: dict[str, Any] = {}
        self._reasons: dict[str, str] = {}
        self._typed = [translated_override(key) for key in request.overrides]

        self._refuse_overrides_that_would_lose()
        self._choose_basics()
        choice = text_model(self.recipe)
        kind = self._choose_loader()
        rows, data = self._choose_rows(kind, choice)
        self._choose_split(rows)
        self._choose_rate(choice)
        self._choose_layout(rows)
        self._choose_length(kind, rows, data)
        require_fit(self.recipe, request.devices, request.chip)

    @property
    def recipe(self) -> Recipe:
        return self._local(recipe_from(self._with_eval_data(), self.request.overrides))

    @property
    def values(self) -> dict[str, Any]:
        """The choices with the overrides laid over them, as the file has them."""
        values = self._overridden(self._with_eval_data())
        return {key: values[key] for key in (*_ORDER, *values) if key in values}

    @property
    def reasons(self) -> dict[str, str]:
        return {key: reason for key, reason in self._reasons.items() if not self._is_overridden(key)}

    def _is_overridden(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{typed}.") for typed in self._typed)

    def _has_typed(self, section: str) -> bool:
        return any(f"{typed}.".startswith(f"{section}.") for typed in self._typed)

    def _set(self, key: str, value: Any, reason: str = "") -> None:
        apply_override(self._chosen, key, value)
        self._reasons |= {key: reason} if reason else {}

    def _overridden(self, values: dict[str, Any]) -> dict[str, Any]:
        values = copy.deepcopy(values)
        for key, value in self.request.overrides.items():
            apply_override(values, key, value)
        return values

    def _with_eval_data(self) -> dict[str, Any]:
        """Evaluation data of the user's own is read just as the training data is, whatever was overridden there."""
        values = copy.deepcopy(self._chosen)
        if self._has_typed(EVAL):
            loader = self._overridden(values)[TRAIN]["data_loader"]
            own = ("dataset_dir", "data_files", "num_samples", "split")
            values[EVAL] = {"data_loader": {key: value for key, value in loader.items() if key not in own}}
        return values

    def _refuse_overrides_that_would_lose(self) -> None:
        if self._is_overridden(LOADER) or any(map(self._has_typed, _NAME_OTHER_DATA)):
            raise InputError(
                f"{TRAIN}: DATA names the data, so override only single keys of its loader. For a mix or another "
                "loader, write the recipe with --write_only, and edit it."
            )
        if self._has_typed("optimizer.learning_rate"):
            raise InputError("--optimizer.learning_rate: the schedule sets the rate. Give --learning_rate.")

    def _choose_basics(self) -> None:
        request = self.request
        self._set("run_mode", "finetune")
        self._set("pretrained_model_dir", request.model)
        self._set("output_dir", request.output_dir)
        if request.lora or asks_for_lora(request.overrides):
            self._set("pet_config", {} if names_an_adapter(request.overrides) else _LORA, "Only these adapters train.")
        handlers = [{"type": "AlpacaInstructDataHandler", "template": "auto"}, {"type": PACKER}]
        self._set(LOADER, {"type": "HFDataLoader", "dataset_dir": request.data, "handler": handlers})
        self._set(f"{TRAIN}.drop_remainder", False, "An epoch's short last batch is trained on too.")
        if not self._has_typed(EVAL):
            self._set(_SPLIT, choices.HELD_OUT_SHARE)  # Until the rows are counted, so that the recipe is valid.
        self._set("lr_schedule", {"type": "CosineWithWarmUpLR", "learning_rate": 1, "warmup_ratio": 0.05})
        if self._has_typed("lr_schedule.warmup_steps"):
            del self._chosen["lr_schedule"]["warmup_ratio"]  # It would win over the steps.
        self._set("runner_wrapper.use_clip_grad", True)
        self._set("context.device_target", request.device_target)
        if request.device_target == CPU:
            return
        self._set("context.memory_optimize_level", "O1")
        if chip_family(request.chip) == "ascend910":
            self._set("model.model_config.compute_dtype", "float16", "This chip has no bfloat16.")
            scale = {"type": "DynamicLossScaleUpdateCell", "loss_scale_value": 65536}
            self._set("runner_wrapper.scale_sense", scale)

    def _choose_loader(self) -> str:
        kind = kind_of(recipe := self.recipe)
        if kind == PAIRS and recipe.task is None:
            raise InputError(
                "--task: the data holds pairs of a better and a worse answer. Say what to learn from them: dpo, orpo "
                "or simpo to align the model, or reward to train a reward model."
            )
        if kind == RUNNING_TEXT:
            loader = {"type": "TextCorpusDataLoader", "dataset_dir": self.request.data}
            self._set(LOADER, loader, "The data is running text, so every token is taught.")
            if self.request.packing is not None:
                raise InputError("--packing: the data is running text, which always fills its rows. Leave it out.")
        return kind

    def _choose_rows(self, kind: str, choice: ModelChoice) -> tuple[Rows, Survey]:
        request, recipe = self.request, self.recipe
        assert recipe.train_dataset
        packing = request.packing
        if self._is_overridden(_HANDLERS) or self._has_typed(f"{_HANDLERS}.1"):
            handlers = recipe.train_dataset.data_loader.options.get("handler")
            packing = isinstance(handlers, list) and any(map(is_packer, handlers))
        given = recipe.seq_length or recipe.model.settings.get("seq_length")
        positions = choice.config.longest_row or limits.SEQ_LENGTH
        bounds = Bounds(request.devices, request.device_target == CPU, positions, given, packing)
        if kind == RUNNING_TEXT:
            data = survey(recipe, min(_TEXT_COUNTED_IN, positions), request.chip, request.write_only)
            rows = choices.rows_of_text(data, bounds)
            self._set("seq_length", rows.seq_length, f"The text has about {data.tokens:,.0f} tokens.")
            return rows, data

        data = survey(recipe, given or min(positions, 2**15), request.chip, request.write_only)
        rows = choices.rows_of_samples(data, bounds)
        about, unit = "about " * data.is_estimated, "side" if data.sides > 1 else "sample"
        lengths = f"The mean {unit} has {about}{data.mean:,.0f} tokens, and the longest {about}{data.longest:,}."
        self._set("seq_length", rows.seq_length, lengths + " Longer ones are cut." * (data.longest > rows.seq_length))
        if data.template and not self._is_overridden(f"{_HANDLERS}.0.template"):
            self._set(f"{_HANDLERS}.0.template", data.template)
            reason = "The model's own template." if data.template == "chat" else "The model has no chat template."
            self._reasons[f"{_HANDLERS}.0"] = reason
        if rows.is_packed:
            self._reasons[f"{_HANDLERS}.1"] = "Samples share a row, but never see each other."
        else:
            self._set(_HANDLERS, self._chosen[TRAIN]["data_loader"]["handler"][:1], "Each sample has its own row.")
        return rows, data

    def _choose_split(self, rows: Rows) -> None:
        recipe = self.recipe
        if self._has_typed(EVAL) or recipe.do_eval is False:
            self._chosen[TRAIN].pop("validation_split", None)
            return
        is_needed = recipe.do_eval or any(map(self._has_typed, _NEED_EVALUATION))
        split = choices.validation_split(rows.count) or choices.HELD_OUT_SHARE * bool(is_needed)
        reason = "These rows only measure the model." if split else "There are too few rows to hold any out."
        self._set(_SPLIT, split, reason)

    def _choose_rate(self, choice: ModelChoice) -> None:
        recipe, width = self.recipe, getattr(choice.config, "hidden_size", choices.USUAL_WIDTH)
        task, has_lora = (recipe.task and recipe.task.type) or "causal_lm", recipe.pet_config is not None
        reason = f"For {task} {'with LoRA' if has_lora else 'on all weights'}, at a width of {width:,}."
        self._set("lr_schedule.learning_rate", choices.learning_rate(task, has_lora, width), reason)

    def _choose_layout(self, rows: Rows) -> None:
        request = self.request
        if request.global_batch and any(map(self._is_overridden, (ACCUMULATION, MICRO_BATCHES))):
            raise InputError("--global_batch_size: the number of micro-batches follows from it. Give one of the two.")
        self._set("runner_config", {"epochs": 1, "batch_size": 1})
        least = request.devices * self.recipe.runner_config.batch_size
        batch = request.global_batch or least * max(round(rows.global_batch / least), 1)
        for key, value in layout_keys(self.recipe, request.devices, request.chip, batch, self._typed).items():
            self._set(key, value)
        batch = as_written(self.recipe, request.devices).global_batch
        if request.global_batch not in (None, batch):
            raise InputError(
                f"--global_batch_size: {request.global_batch} rows cannot be shared out evenly among the replicas and "
                f"their micro-batches. The nearest that can is {batch}."
            )
        self._reasons[BATCH] = f"The rows of a micro-batch. A step has {batch:,}."
        if request.device_target != CPU:
            self._reasons["context"] = f"The job is estimated to fit {request.devices} {request.chip} card(s)."

    def _choose_length(self, kind: str, rows: Rows, data: Survey) -> None:
        recipe = self.recipe
        section = recipe.train_dataset
        assert section
        held_out = section.validation_split * (rows.count if section.validation_split < 1 else 1)
        batch = as_written(recipe, self.request.devices).global_batch
        steps_an_epoch = math.ceil(max(rows.count - held_out, 1) / batch)
        epochs = choices.epochs(data.samples, steps_an_epoch, kind == INSTRUCTIONS and recipe.task is None)
        self._set("runner_config.epochs", epochs, f"About {epochs * steps_an_epoch:,} steps.")
        runner = self.recipe.runner_config
        if runner.max_steps:
            del self._chosen["runner_config"]["epochs"]
        if recipe.evaluates:
            self._set("eval_step_interval", choices.eval_interval(runner.max_steps or runner.epochs * steps_an_epoch))
