"""Which model a sizing answer is about. A recipe's sizes win over config.json, so it may not be the one it names."""

from dataclasses import dataclass
from typing import Any

from mindtrain import registry
from mindtrain.models.selection import ModelChoice
from mindtrain.models.sizes import LAYERS, SizeChange
from mindtrain.tasks.building import unsplit_meta_model
from mindtrain.tasks.counting import parameter_count, trainable_count
from mindtrain.training.job import Job


@dataclass(frozen=True)
class Subject:
    source: str
    """The recipe's pretrained_model_dir."""
    model_class: str
    parameters: int
    changes: list[SizeChange]
    """Where the recipe contradicts the source's config.json."""
    trainable: int | None = None
    """How many of the parameters train, if the job does and could be laid out."""

    @classmethod
    def of(cls, job: Job) -> "Subject":
        """Where the layout is wrong, the parameters are counted on one device."""
        choice, recipe = job.choice, job.recipe
        model = job.meta_model or unsplit_meta_model(choice.model_class, choice.config, recipe.task)
        trainable = trainable_count(model) if recipe.trains and job.meta_model else None
        name = choice.model_class.__name__
        return cls(recipe.pretrained_model_dir, name, parameter_count(model), _changes(choice), trainable)

    @property
    def name(self) -> str | None:
        if not self.changes:
            return self.source or None
        first, *others = self.changes
        if not others and first.key == LAYERS and first.recipe < first.pretrained:
            return f"{self.source}, cut to {first.recipe} of its {first.pretrained} layers"
        return f"the recipe's own, which is not {self.source} ({'; '.join(map(str, self.changes))})"

    @property
    def misfits(self) -> list[SizeChange]:
        """Return the changes with which the source's weights cannot be loaded."""
        return [
            change
            for change in self.changes
            if change.is_of_width or (change.key == LAYERS and change.recipe > change.pretrained)
        ]

    def as_report(self) -> dict[str, Any]:
        return {
            "model": self.model_class,
            "model_name": self.name,
            "model_changes": [change._asdict() for change in self.changes],
            "parameters": self.parameters,
            "trainable_parameters": self.trainable,
        }

    def __str__(self) -> str:
        source = f" from {self.source}" if self.source and not self.changes else ""
        return f"{self.model_class}{source} ({self.parameters:,} parameters)"


def _changes(choice: ModelChoice) -> list[SizeChange]:
    config, published = choice.config, choice.published
    family = registry.registered("config").get(str(published.get("model_type")), type(config))
    of_type = [] if family is type(config) else [SizeChange("type", type(config).__name__, family.__name__)]
    before_growing = config.model_copy(update={"vocab_size": choice.vocabulary.base_size or config.vocab_size})
    return of_type + before_growing.size_changes(published)
