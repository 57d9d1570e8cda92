"""A checkpoint of LoRA as a folder that PEFT loads. It needs none of the base's weights."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain import hub
from mindtrain.adapters.sites import Site, Target, is_head_tied, sites_of, targets_among
from mindtrain.checkpoint import store
from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.new_folder import require_empty
from mindtrain.checkpoint.peft_folder import PREFIX, ROWS, WEIGHTS_FILE
from mindtrain.checkpoint.peft_weights import kinds_of
from mindtrain.checkpoint.sources import specs_of
from mindtrain.checkpoint.tensor_file import write_tensors
from mindtrain.config.schema import parse
from mindtrain.errors import InputError
from mindtrain.export.exporting import DTYPES, copy_tokenizer, saved_model, write_json, writing
from mindtrain.export.tensors import ExportedTensors
from mindtrain.models.adaptation import EMBEDDING, HEAD, new_rows_of, table_of
from mindtrain.models.base import Model, ModelConfig
from mindtrain.models.published import settings_from
from mindtrain.parallel.slices import whole

logger = logging.getLogger(__name__)

_TASK_TYPES = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}


def export_adapter(
    source: Path, target: Path, dtype: str | None = None, tokenizer: str = "", approximate: bool = False
) -> Path:
    """Export the newest checkpoint at `source`, and return it. The tensors are float32 by default, as PEFT's are."""
    require_empty(target)
    checkpoint, model, config = saved_model(source)
    if checkpoint.manifest.base is None:
        raise InputError(f"--adapter: {checkpoint.folder} was trained without pet_config, and so has no adapter.")
    changes = _changes_to_base(checkpoint, model, config)
    if changes and not approximate:
        raise InputError(
            *(f"--adapter: {change}, which an adapter cannot carry." for change in changes),
            "Export the merged model, or add --approximate and give the base those settings yourself.",
        )
    adapter = _PeftForm(checkpoint, model)
    with writing(target, last=hub.ADAPTER_FILE) as draft:
        copy_tokenizer(checkpoint, tokenizer, draft)
        dtypes = dict.fromkeys(adapter.shapes, DTYPES[dtype or "float32"])
        write_tensors(draft / WEIGHTS_FILE, adapter.shapes, lambda name: adapter.readers[name](), dtypes)
        write_json(draft / hub.ADAPTER_FILE, adapter.settings())
    return checkpoint.folder


def _changes_to_base(checkpoint: Checkpoint, model: Model, config: ModelConfig) -> list[str]:
    """PEFT builds the base from its own config.json, which lacks whatever the recipe changed."""
    published, changes = checkpoint.manifest.model.published, []
    with contextlib.suppress(InputError):
        base = config.from_nested(published, {}) or parse(type(config), settings_from(type(config), published, set()))
        ours, theirs = config.maths_beyond_shapes(), base.maths_beyond_shapes()
        changes = [f"the recipe made {key} {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key]]
    plan = model.weight_table.export()
    scaled = [name for name, factor in plan.factors.items() if np.any(factor != 1)]
    changes = changes or [f"the recipe scales {name}" for name in scaled[:1]]
    return changes + [reason.removesuffix(".") for reason in plan.inexpressible]


class _PeftForm:
    def __init__(self, checkpoint: Checkpoint, model: Model) -> None:
        self.checkpoint, self.model, self.plan = checkpoint, model, checkpoint.manifest.model.adaptation
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.readers: dict[str, Callable[[], np.ndarray]] = {}
        sites = sites_of(model)
        self.tables = {site.name: site.modules[0] for site in sites if site.name in (EMBEDDING, HEAD)}
        self.is_tied = is_head_tied(model, sites)
        self.targets = targets_among(sites, self.plan.targets)
        if both := sorted({*self.plan.targets} & {*self.plan.new_rows}):
            raise InputError(
                f"--adapter: PEFT cannot have both LoRA and new tokens' rows on {self.tables[both[0]]}. "
                "Export the merged model."
            )
        by_owner: dict[str, list[Target]] = {}
        for target in self.targets:
            by_owner.setdefault(target.a, []).append(target)
        for members in by_owner.values():
            self._add_factors(members)
        for place in self.plan.new_rows:
            rows = new_rows_of(EMBEDDING if self.is_tied else place)
            self._add(f"{self.tables[place]}.{ROWS}", checkpoint.shapes[rows], partial(self._read, rows))
        self._add_whole_weights()

    def _add(self, name: str, shape: tuple[int, ...], read: Callable[[], np.ndarray]) -> None:
        self.shapes[PREFIX + name], self.readers[PREFIX + name] = shape, read

    def _read(self, name: str) -> np.ndarray:
        return self.checkpoint.read(name, whole(self.checkpoint.manifest.tensors[name].shape))

    def _factor(self, name: str, ours: str, theirs: str, expert: int) -> np.ndarray:
        region = whole(self.checkpoint.manifest.tensors[name].shape)
        region = ((expert, expert + 1), *region[1:]) if "e" in ours else region
        return np.einsum(f"{ours}->{theirs}", self.checkpoint.read(name, region))

    def _b(self, members: list[Target], shape: tuple[int, int], expert: int) -> np.ndarray:
        """A matrix of the module that is not adapted has zeros."""
        values = np.zeros(shape, np.float32)
        for target in members:
            values[target.site.module_rows] = self._factor(target.b, target.site.factor_axes[1], "or", expert)
        return values

    def _add_factors(self, members: list[Target]) -> None:
        assert self.plan.lora
        site: Site = members[0].site
        (a_kind, b_kind), rank = kinds_of(site), self.plan.lora.lora_rank
        if f"{PREFIX}{site.modules[0]}.{a_kind}" in self.shapes:
            raise InputError(
                f"--adapter: the parts of {site.modules[0]} have different inputs, which PEFT cannot express. "
                "Export the merged model."
            )
        for expert, module in enumerate(site.modules):
            read_a = partial(self._factor, members[0].a, site.factor_axes[0], "ri", expert)
            self._add(f"{module}.{a_kind}", (rank, site.inputs), read_a)
            self._add(
                f"{module}.{b_kind}", shape := (site.module_outputs, rank), partial(self._b, members, shape, expert)
            )

    def _add_whole_weights(self) -> None:
        specs, table = specs_of(self.model), self.model.weight_table
        own = {name: specs[name] for name in (*self.plan.trained, *self.plan.carried)}
        tensors = ExportedTensors(self.checkpoint, own, table.stored_as, replace(table.export(), copies={}), False)
        for stored, shape in tensors.shapes.items():
            module, _, kind = self.model.backbone.weight_table.name_in_memory(stored).rpartition(".")
            is_shared = self.is_tied and module == self.tables[EMBEDDING]
            for each in self.tables.values() if is_shared else [module]:
                self._add(f"{each}.{self._wrappers(each)}{kind}", shape, partial(tensors.fetch, stored))

    def _wrappers(self, module: str) -> str:
        """PEFT keeps an adapted table's own weight inside the layers that it wraps around it."""
        place = next((place for place, name in self.tables.items() if name == module), None)
        return "token_adapter.base_layer." * (place in self.plan.new_rows) + "base_layer." * (
            place in self.plan.targets
        )

    def settings(self) -> dict[str, Any]:
        plan, lora, manifest = self.plan, self.plan.lora, self.checkpoint.manifest
        assert lora and manifest.base
        architecture = self.model.weight_table.export().config["architectures"][0]
        settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": next((kind for end, kind in _TASK_TYPES.items() if architecture.endswith(end)), None),
            "base_model_name_or_path": self._base_name(),
            "inference_mode": True,
            "r": lora.lora_rank,
            "lora_alpha": int(lora.lora_alpha) if lora.lora_alpha % 1 == 0 else lora.lora_alpha,
            "lora_dropout": lora.lora_dropout,
            "use_rslora": lora.use_rslora,
            "bias": "none",
            "target_modules": self._shortest_targets(),
            "modules_to_save": list(plan.saved_modules) or None,
        }
        if self.is_tied and table_of(EMBEDDING) in plan.trained:
            saved = sorted({*plan.saved_modules, *self.tables.values()})
            settings |= {"modules_to_save": saved, "ensure_weight_tying": True}
        if plan.new_rows:
            ids = list(plan.vocabulary.new_ids)
            settings["trainable_token_indices"] = ids if self.is_tied else {self.tables[n]: ids for n in plan.new_rows}
        return settings

    def _shortest_targets(self) -> list[str]:
        """Inference servers expect names such as q_proj. A whole name is written where that would match too much."""
        adapted = {module for target in self.targets for module in target.site.modules}
        others = {module for site in sites_of(self.model) for module in site.modules} - adapted
        too_wide = {module.rpartition(".")[2] for module in others}
        return sorted({name if (last := name.rpartition(".")[2]) in too_wide else last for name in adapted})

    def _base_name(self) -> str | None:
        assert self.checkpoint.manifest.base
        name = self.checkpoint.manifest.base.origin.name
        if name and not store.is_complete(Path(name)) and not Path(name).is_file():
            return name
        logger.warning(
            f"The adapter's base is {name or 'random weights'}, which is not a model folder that transformers loads. "
            "Give PEFT a model with those same weights."
        )
        return None
