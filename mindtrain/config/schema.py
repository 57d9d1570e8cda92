"""The base class of every recipe section, and the rewording of pydantic's errors as sentences that name the key."""

import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from mindtrain.config.kinds import is_of_kind, without_text
from mindtrain.config.places import place_of
from mindtrain.errors import InputError, suggestion

_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return value


def _whole(value: Any) -> Any:
    """Accept a quoted `1e4` as a whole number, just as an unquoted one is accepted."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?", value):
        return float(value)
    return _not_boolean(value)


def _dtype_name(value: Any) -> Any:
    name = re.sub(r"^(torch|mindspore|mstype|ms)\.", "", str(value).strip().lower())
    return _SHORT_DTYPES.get(name, name) if isinstance(value, str) else value


Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Integer, Field(ge=1)]
Index = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Dtype = Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_dtype_name)]


def _is_nothing(value: Any) -> bool:
    """Whether a value counts as absent. MindFormers treats the text `'None'` as `None`."""
    return value is None or (isinstance(value, str) and value == "None")


def _as_choice(value: Any, field: FieldInfo) -> Any:
    """Match a text to one of a key's fixed choices.

    pydantic alone would refuse a quoted number, or another letter case.
    """
    if isinstance(value, str) and typing.get_origin(field.annotation) is Literal:
        choices = typing.get_args(field.annotation)
        by_text = {str(choice).lower(): choice for choice in choices}
        return value if value in choices else by_text.get(value.lower(), value)
    return value


def with_default_type(keys: Any, default: str) -> Any:
    """Return a section's keys with `default` as their `type`, unless they name one."""
    if isinstance(keys, Mapping) and (_is_nothing(keys.get("type")) or keys["type"] == ""):
        return {**keys, "type": default}
    return keys


def default_type(name: str) -> BeforeValidator:
    """Mark a section that may be absent, and that has this `type` when it is given without one."""
    return BeforeValidator(lambda keys: with_default_type(keys, name))


def short_for(key: str = "") -> BeforeValidator:
    """Let a section be written as True or False; or, if it has a main `key`, as the value of that."""

    def expanded(value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return {key: value} if key and isinstance(value, str | int | float) else value

    return BeforeValidator(expanded)


def _listed(values: Any) -> Any:
    return values if isinstance(values, list | tuple) else [values] * (values != "")


Texts = Annotated[list[str], BeforeValidator(_listed)]
"""A list of texts, which may be written as its only item."""


def _completed(value: Any, field: FieldInfo) -> Any:
    """A section that is given in part keeps the `type` of its default."""
    if isinstance(field.default, Component):
        return with_default_type(value, field.default.type)
    return _as_choice(value, field)


class Section(BaseModel):
    """An immutable part of a recipe. Unknown keys are errors, and a key with no value takes its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=(), coerce_numbers_to_str=True)

    spellings: ClassVar[dict[str, str]] = {}
    """Maps each other name that a key may be written under to the key's own name."""

    @classmethod
    def respell(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` under this section's own key names."""
        result: dict[str, Any] = {}
        written_as: dict[str, str] = {}
        for written, value in values.items():
            name = cls.spellings.get(written, written)
            if name in result and result[name] != value:
                raise ValueError(f"'{written_as[name]}' and '{written}' are the same setting, but differ")
            result[name], written_as[name] = value, written
        return result

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {name: value for name, value in cls.respell(values).items() if not _is_nothing(value)}
        fields = cls.model_fields
        return {name: _completed(value, fields[name]) if name in fields else value for name, value in given.items()}


class Component(Section):
    """A section that names a registered class as its `type`. The registry checks its other keys against that class."""

    model_config = ConfigDict(extra="allow")

    type: str = ""
    """It is empty if the recipe names none. The registry refuses that, since only it knows the choices."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


Parsed = TypeVar("Parsed", bound=Section)


def parse(section: type[Parsed], values: Any, key: str = "") -> Parsed:
    """Validate `values`, found at `key` in the recipe."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        by_key: dict[str, list[str]] = {}
        for found in error.errors():
            path, owner = _locate(section, found["loc"])
            at = ".".join(filter(None, [key, *path]))
            place = "" if found["type"] == "missing" else place_of(at, found["input"])
            by_key.setdefault(at, []).append(
                _describe(found, owner, is_in_file=bool(place)) + f" ({place})" * bool(place)
            )
        raise InputError(*(f"{at}: {texts[0]}" if at else texts[0] for at, texts in by_key.items())) from None


def _locate(section: type[Section], location: tuple[int | str, ...]) -> tuple[list[str], type[Section]]:
    """Return the keys in an error's location, without the names of union members, and the section of the last."""
    path: list[str] = []
    owner = section
    inside: type[Section] | None = section
    for part in location:
        if isinstance(part, int):
            path.append(str(part))
        elif inside is not None and part.isidentifier() and part != inside.__name__:
            path.append(part)
            owner = inside
            field = inside.model_fields.get(part)
            inside = _section_in(field.annotation) if field else None
        elif inside is not None and part == location[-1] and "[" not in part and part != inside.__name__:
            path.append(part)
            owner = inside
    return path, owner


def _section_in(annotation: Any) -> type[Section] | None:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def _describe(error: Mapping[str, Any], owner: type[Section], is_in_file: bool) -> str:
    """Text that no recipe file holds came from an override. It may be a secret, so only its kind is given."""
    if error["type"] == "extra_forbidden":
        takes = {field.alias or name: field.annotation for name, field in owner.model_fields.items()}
        takes |= {other: takes.get(own, Any) for other, own in owner.spellings.items()}
        advice = suggestion(str(error["loc"][-1]), takes, lambda name: is_of_kind(error["input"], takes[name]))
        return f"unknown key. {advice}".strip()
    if error["type"] == "missing":
        return "this key is required."
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        quoted = f", not '{error['input']}'"
        return f"{reason if is_in_file else reason.replace(quoted, '')}."
    expected = "should be a mapping" if error["type"] == "model_type" else error["msg"].removeprefix("Input ")
    return f"{expected}, not {repr(error['input'])[:80] if is_in_file else without_text(error['input'])}."
