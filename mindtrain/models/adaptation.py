"""What has been done to a model for fine-tuning, as plain data. `adapters` does it, and checkpoints record it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from mindtrain.config.adapters import Lora

EMBEDDING, HEAD = "embedding", "head"
"""The places of the two layers that have a row for each token."""


def table_of(place: str) -> str:
    return f"{place}.weight"


def new_rows_of(place: str) -> str:
    return f"{place}.new_rows"


class Vocabulary(BaseModel):
    """How the token tables differ from those of the base weights."""

    model_config = ConfigDict(frozen=True)

    new_ids: tuple[int, ...] = ()
    """The tokens whose rows train, even in a frozen table."""
    base_size: int | None = None
    """The size before it grew, if it did."""
    unties: bool = False
    """Whether the head starts as a copy of the embedding, to which the base ties it."""


class Adaptation(BaseModel):
    """Every name is one of ours."""

    model_config = ConfigDict(frozen=True)

    lora: Lora | None = None
    targets: tuple[str, ...] = ()
    """The matrices that LoRA adapts. One name stands for that matrix of all of a layer's experts."""
    trained: tuple[str, ...] = ()
    """Under LoRA, the model's own weights that train too."""
    saved_modules: tuple[str, ...] = ()
    """The modules that hold those, under PEFT's names."""
    carried: tuple[str, ...] = ()
    """The frozen tables that came with an imported adapter, in place of the base's."""
    vocabulary: Vocabulary = Vocabulary()
    new_rows: tuple[str, ...] = ()
    """The places of the frozen tables whose rows for the new tokens are a weight of their own."""

    @property
    def adds_weights(self) -> bool:
        return bool(self.lora or self.new_rows)

    def structure(self) -> dict[str, Any]:
        """Return what gives the added weights their meaning, under the keys of a recipe."""
        return {
            "pet_config.lora_rank": self.lora and self.lora.lora_rank,
            "pet_config.lora_alpha": self.lora and self.lora.lora_alpha,
            "pet_config.use_rslora": self.lora and self.lora.use_rslora,
            "pet_config.target_modules": self.targets,
            "pet_config.modules_to_save": (*self.trained, *self.carried),
            "new_tokens": self.vocabulary.new_ids if self.new_rows else (),
        }

    def differences_from(self, saved: "Adaptation") -> list[str]:
        """Return a sentence for each key under which these added weights are not those that were saved."""
        if (self.lora is None) != (saved.lora is None):
            return [f"pet_config: the checkpoint was trained {'with' if saved.lora else 'without'} it."]
        now, before = self.structure(), saved.structure()
        return [f"{key}: {_difference(before[key], now[key])}." for key in now if now[key] != before[key]]


def _difference(before: Any, now: Any) -> str:
    if not isinstance(now, tuple):
        return f"it was {before}, and is now {now}"
    example = next((item for item in (*before, *now) if (item in before) != (item in now)), now[:1])
    return f"it {'no longer' if example in before else 'now'} covers {example}"


@dataclass(frozen=True)
class PeftAdapter:
    """What a PEFT folder holds. Every name is PEFT's."""

    folder: Path
    lora: Lora
    modules: frozenset[str]
    """Those that have LoRA's factors."""
    modules_to_save: tuple[str, ...]
    whole_modules: frozenset[str]
    """Those whose own weights are in the folder."""
    token_modules: frozenset[str]
    token_ids: tuple[int, ...]
    """The tables that have trained rows, and the tokens of those rows."""
    vocab_size: int
    """The least that its tensors need."""
    unties: bool
    """Whether it trained the embedding or the head by itself, where the model may tie the two."""

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").is_file()
