"""Which model a sizing answer is about. A recipe's sizes win over config.json, so it may not be the one it names."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mindtrain import registry
from mindtrain.config.schema import Section
from mindtrain.models.selection import ModelChoice
from mindtrain.planning.memory import parameter_count
from mindtrain.training.job import Job

_LAYERS = "num_hidden_layers"
_WIDTHS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "head_dim",
    "num_key_value_heads",
    "num_experts",
    "moe_intermediate_size",
)
"""Weights that were saved with another value of one of these have other shapes."""
_SIZES = (
    *_WIDTHS,
    _LAYERS,
    "num_attention_heads",
    "expand_ratio",
    "n_positions",
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "num_experts_per_tok",
    "decoder_sparse_step",
    "mlp_only_layers",
    "cross_attention_layers",
    "num_global_layers",
    "intermediate_layers_indices",
    "image_size",
    "patch_size",
    "max_num_tiles",
)


class Change(NamedTuple):
    key: str
    recipe: Any
    pretrained: Any

    def __str__(self) -> str:
        return f"{self.key} is {self.recipe}, not {self.pretrained}"


@dataclass(frozen=True)
class Subject:
    source: str
    """The recipe's pretrained_model_dir."""
    model_class: str
    parameters: int
    changes: list[Change]
    """Where the recipe contradicts the source's config.json."""

    @classmethod
    def of(cls, job: Job) -> "Subject":
        choice = job.choice
        return cls(job.recipe.pretrained_model_dir, choice.model_class.__name__, parameter_count(job), _changes(choice))

    @property
    def name(self) -> str | None:
        if not self.changes:
            return self.source or None
        first, *others = self.changes
        if not others and first.key == _LAYERS and first.recipe < first.pretrained:
            return f"{self.source}, cut to {first.recipe} of its {first.pretrained} layers"
        return f"the recipe's own, which is not {self.source} ({'; '.join(map(str, self.changes))})"

    @property
    def misfits(self) -> list[Change]:
        """Return the changes with which the source's weights cannot be loaded."""
        is_deeper = any(change.key == _LAYERS and change.recipe > change.pretrained for change in self.changes)
        keys = (*_WIDTHS, *[_LAYERS] * is_deeper)
        return [change for change in self.changes if change.key.removeprefix("vision.") in keys]

    def as_report(self) -> dict[str, Any]:
        return {
            "model": self.model_class,
            "model_name": self.name,
            "model_changes": [change._asdict() for change in self.changes],
            "parameters": self.parameters,
        }

    def __str__(self) -> str:
        source = f" from {self.source}" if self.source and not self.changes else ""
        return f"{self.model_class}{source} ({self.parameters:,} parameters)"


def _changes(choice: ModelChoice) -> list[Change]:
    config, published = choice.config, choice.published
    family = registry.registered("config").get(str(published.get("model_type")), type(config))
    changes = [] if family is type(config) else [Change("type", type(config).__name__, family.__name__)]
    changes += _changed_sizes(config, published.get("text_config") or published)
    if isinstance(tower := getattr(config, "vision", None), Section):
        changes += _changed_sizes(tower, published.get("vision_config") or {}, "vision.")
    return changes


def _changed_sizes(config: Section, published: dict[str, Any], prefix: str = "") -> list[Change]:
    stated = {config.spellings.get(key, key): value for key, value in published.items()}
    if stated.get("intermediate_layers_are") == "outputs":  # the same taps have other numbers in such a file
        stated.pop("intermediate_layers_indices", None)
    # A size that config.json leaves out, or gives as null, is not contradicted.
    return [
        Change(prefix + key, getattr(config, key), stated[key])
        for key in _SIZES
        if key in type(config).model_fields
        and isinstance(stated.get(key), int | list)
        and getattr(config, key) not in (None, stated[key])
    ]
