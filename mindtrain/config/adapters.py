"""The keys that choose what trains: `pet_config`, `freeze` and `new_tokens`. docs/adapters.md describes them."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from mindtrain import limits
from mindtrain.config.schema import Count, NonNegative, Positive, Section
from mindtrain.errors import InputError

KEY = "pet_config"
ALL_LINEAR = "all-linear"
OTHER_PLACES = (f"model.model_config.{KEY}", f"model.{KEY}")
"""Where MindFormers' recipes keep the section."""
_SEVERAL_NAMES = re.compile(r"\s*[\w.-]+(\s*,\s*[\w.-]+)+\s*,?\s*")


def _as_list(values: Any) -> Any:
    return [values] * (values != "") if isinstance(values, str) else values


def _without_commas(names: Any) -> Any:
    """`q_proj,v_proj` is a list in other trainers' recipes, and could match nothing as a pattern."""
    return re.findall(r"[\w.-]+", names) if isinstance(names, str) and _SEVERAL_NAMES.fullmatch(names) else names


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    return pattern


Text = Annotated[str, Field(min_length=1)]
Patterns = Annotated[list[Annotated[Text, AfterValidator(_compiles)]], BeforeValidator(_as_list)]
Tokens = Annotated[list[Text], BeforeValidator(_as_list), Field(max_length=limits.VOCABULARY)]
Modules = Annotated[list[Text] | str, BeforeValidator(_without_commas)]
"""As in PEFT: a list of the ends of modules' names, or one regular expression for the whole of a name."""


class Lora(Section):
    lora_rank: Annotated[Count, Field(le=limits.LORA_RANK)] = 8
    """The rank of the two small matrices that LoRA adds to each target."""
    lora_alpha: Positive = 16
    """An adapter's result is multiplied by this over the rank."""
    lora_dropout: Annotated[NonNegative, Field(lt=1)] = 0
    """The dropout rate on an adapter's input."""
    use_rslora: bool = False
    """Divides `lora_alpha` by the square root of the rank, and not by the rank."""

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank ** (0.5 if self.use_rslora else 1)


class PetConfig(Lora):
    spellings: ClassVar[dict[str, str]] = {"r": "lora_rank", "exclude_layers": "exclude_modules"}

    pet_type: Literal["lora"] = "lora"
    """The kind of adapter."""
    target_modules: Modules = ALL_LINEAR
    """The modules to adapt: `all-linear`, a list of the ends of their names, or one regular expression."""
    exclude_modules: Modules = []
    """The modules to leave out of those, written in the same way."""
    modules_to_save: Annotated[list[Text], BeforeValidator(_as_list), BeforeValidator(_without_commas)] = []
    """The ends of the names of modules that train whole, such as `lm_head`."""
    adapter_dir: str = ""
    """A PEFT folder or hub name to start from, which also gives the keys above."""

    @field_validator("target_modules", "exclude_modules")
    @classmethod
    def _of_a_pattern(cls, modules: list[str] | str) -> list[str] | str:
        return _compiles(modules) if isinstance(modules, str) else modules

    @property
    def lora(self) -> Lora:
        return Lora(**self.model_dump(include=set(Lora.model_fields)))


def with_pet_config_moved(values: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's values with the section at the top level. An empty one asks for nothing, and is taken out."""
    moved = dict(values)
    found = [moved.pop(KEY, None)]
    if isinstance(moved.get("model"), dict):
        model = moved["model"] = dict(moved["model"])
        found.append(model.pop(KEY, None))
        if isinstance(model.get("model_config"), dict):
            model["model_config"] = dict(model["model_config"])
            found.append(model["model_config"].pop(KEY, None))
    given = [section for section in found if section and str(section).lower() not in ("false", "none")]
    if len(given) > 1 and any(section != given[0] for section in given):
        raise InputError(f"{KEY}: the recipe has it in two places, and they differ. Keep one.")
    return moved | {KEY: given[0]} if given else moved
