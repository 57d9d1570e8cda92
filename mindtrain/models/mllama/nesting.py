"""Reading the nested configs of a recipe and of a config.json as one. Errors name the key where it is written."""

import re
from typing import Any, Literal, TypeVar

from mindtrain.config.kinds import without_text
from mindtrain.config.schema import Positive, Section, parse
from mindtrain.config.upstream import set_aside
from mindtrain.errors import InputError, Problems
from mindtrain.layers.rope import RopeScaling
from mindtrain.models.base import SETTINGS_KEY, ModelConfig
from mindtrain.models.published import KEY, settings_from

Config = TypeVar("Config", bound=ModelConfig)

TAPS_ARE = "intermediate_layers_are"
"""Our addition to a config.json's vision_config: whether its taps are layers' "inputs" or "outputs"."""
_TAPS = "intermediate_layers_indices"
_LAST_TO_TAP_INPUTS = (4, 54)
"""The release of transformers. 4.55 repeats the last layer's output for every tap, and 4.56 and 4.57 tap outputs."""
_TEXT_KEY, _VISION_KEY = (f"{SETTINGS_KEY}.{part}_model.model_config" for part in ("text", "vision"))
_TYPES = {
    "text_model": ("MllamaForCausalLM", "MllamaTextConfig", "mllama_text_model"),
    "vision_model": ("MllamaVisionModel", "MllamaVisionConfig", "mllama_vision_model"),
}
_OTHER_PLACES = {"text_model": ("text_config",), "vision_model": ("vision_config", "vision")}
"""Where else a part's keys may stand: under transformers' name for it, or under that of our config's own field."""


class _Extension(Section):
    """MindFormers' way to stretch RoPE."""

    extend_method: Literal["None", "PI", "NTK", "LLAMA3"] = "None"
    scaling_factor: RopeScaling | Positive = 1.0

    def as_rope_keys(self, theta: Any) -> dict[str, Any]:
        given = self.scaling_factor
        scaling = given.model_dump() if isinstance(given, RopeScaling) else {"factor": given}
        if self.extend_method == "LLAMA3" and not scaling.get("original_max_position_embeddings"):
            raise InputError(
                f"{_TEXT_KEY}.scaling_factor: LLAMA3 needs a mapping with factor and original_max_position_embeddings."
            )
        rope_type = {"PI": "linear", "LLAMA3": "llama3"}.get(self.extend_method)
        return {
            "rope_scaling": scaling | {"rope_type": rope_type} if rope_type else {},
            "rope_theta": theta * scaling["factor"] if self.extend_method == "NTK" else theta,
        }


def parse_nested(
    config_class: type[Config], vision_class: type[Section], published: dict[str, Any], written: dict[str, Any]
) -> Config:
    """The whole model's keys win over its parts'."""
    written, problems = dict(written), Problems()
    text = _part(written, "text_model", config_class, problems)
    if text.get("checkpoint_name_or_path"):
        problems.add(f"{_TEXT_KEY}.checkpoint_name_or_path: weights load as a whole. Name them in load_checkpoint.")
    if text.pop("vision", None) is not None:
        problems.add(f"{_TEXT_KEY}.vision: the vision tower's keys belong under {_VISION_KEY}.")
    vision = _part(written, "vision_model", vision_class, problems)
    vision = set_aside(vision, _VISION_KEY, "MllamaVisionConfig", problems)
    with problems.collect():
        published_vision = _published_vision(vision_class, published, _TAPS in vision)
        tower = parse(vision_class, published_vision | vision, _VISION_KEY)
    problems.raise_any()

    own = _respelt(config_class, set_aside(written, SETTINGS_KEY, "MllamaTextConfig", problems), SETTINGS_KEY)
    text = set_aside(text, _TEXT_KEY, "MllamaTextConfig", problems)
    problems.raise_any()
    published_text = _mapping(published.get("text_config"), f"{KEY}: text_config")
    values = settings_from(config_class, published_text, {*text, *own}) | text | own | {"vision": tower}
    extension = {key: values.pop(key) for key in _Extension.model_fields if key in values}
    stretch = parse(_Extension, extension, _TEXT_KEY)
    config = _parse_by_origin(config_class, values, own)
    if not extension:
        return config
    rope = stretch.as_rope_keys(getattr(config, "rope_theta"))  # noqa: B009
    if "extend_method" not in extension:
        if stretch.scaling_factor != 1:
            raise InputError(f"{_TEXT_KEY}.scaling_factor: it needs an extend_method, such as PI. Or remove it.")
        return config
    if (text | own).get("rope_scaling"):
        if rope["rope_scaling"]:
            raise InputError(
                f"{SETTINGS_KEY if 'rope_scaling' in own else _TEXT_KEY}.rope_scaling: extend_method "
                f"{stretch.extend_method} sets it too. Remove it, or set extend_method to None."
            )
        del rope["rope_scaling"]
    return _parse_by_origin(config_class, values | rope, own)


def _part(written: dict[str, Any], name: str, schema: type[Section], problems: Problems) -> dict[str, Any]:
    """Take one part's settings out of `written`, in `schema`'s spelling and without the keys that name classes."""
    key, (architecture, *config_types) = f"{SETTINGS_KEY}.{name}", _TYPES[name]

    class Part(Section):
        arch: dict[Literal["type"], str] = {}

    section = _mapping(written.pop(name, None), key)
    places = {f"{key}.model_config": section.pop("model_config", None)}
    places |= {f"{SETTINGS_KEY}.{other}": written.pop(other, None) for other in _OTHER_PLACES[name]}
    settings = _joined(schema, places, problems)
    if (named := parse(Part, section, key).arch.get("type", architecture)) != architecture:
        problems.add(f"{key}.arch.type: should be {architecture}, not '{named}'.")
    for label in ("type", "model_type"):
        if (named := settings.pop(label, None) or config_types[0]) not in config_types:
            problems.add(f"{key}.model_config.{label}: should be {' or '.join(config_types)}, not '{named}'.")
    return set_aside(settings, f"{key}.model_config", "model_config", problems)


def _joined(schema: type[Section], places: dict[str, Any], problems: Problems) -> dict[str, Any]:
    """Join the mappings that hold one part's keys. None of them wins, so they must agree."""
    settings: dict[str, Any] = {}
    written_at: dict[str, str] = {}
    for place, keys in places.items():
        for name, value in _respelt(schema, _mapping(keys, place), place).items():
            if settings.get(name) is None:
                settings[name], written_at[name] = value, place
            elif value not in (None, settings[name]):
                problems.add(f"{place}.{name}: it is {value}, but {written_at[name]}.{name} is {settings[name]}.")
    return settings


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise InputError(f"{key}: should be a mapping, not {without_text(value)}.")
    return dict(value or {})


def _respelt(section: type[Section], values: dict[str, Any], key: str) -> dict[str, Any]:
    try:
        return section.respell(values)
    except ValueError as error:
        raise InputError(f"{key}: {error}.") from None


def _parse_by_origin(config_class: type[Config], values: dict[str, Any], own: dict[str, Any]) -> Config:
    def where_written(problem: str) -> str:
        return SETTINGS_KEY if re.split("[.:]", problem)[0] in own else _TEXT_KEY

    try:
        return parse(config_class, values)
    except InputError as error:
        located = [
            where_written(text) + ("." if re.match(r"[\w.]+:", text) else ": ") + text for text in error.problems
        ]
        raise InputError(*located) from None


def _published_vision(vision_class: type[Section], published: dict[str, Any], has_own_taps: bool) -> dict[str, Any]:
    """Return the vision settings of a config.json, with its taps as layers' inputs."""
    stated = _respelt(vision_class, _mapping(published.get("vision_config"), f"{KEY}: vision_config"), KEY)
    if not stated:
        return {}
    # This is the one default that differs in transformers.
    values = {"image_size": 448} | {key: value for key, value in stated.items() if key in vision_class.model_fields}
    taps = values.get(_TAPS) or vision_class.model_fields[_TAPS].default
    if has_own_taps or not isinstance(taps, list) or not all(isinstance(index, int) for index in taps):
        return values
    version, next_inputs = str(published.get("transformers_version")), [index + 1 for index in taps]
    is_old = tuple(map(int, re.findall(r"\d+", version)[:2])) <= _LAST_TO_TAP_INPUTS
    convention = stated.get(TAPS_ARE, "inputs" if is_old else None)
    if convention not in ("inputs", "outputs"):
        raise InputError(
            f"{_VISION_KEY}.{_TAPS}: config.json does not say whether its {taps} are layers' inputs, as for the "
            f"released weights, or their outputs, as in transformers 4.56 and 4.57. Set this key to {taps} if the "
            f"weights were only saved again, or to {next_inputs} if they were trained in such a release."
        )
    return values | {_TAPS: taps if convention == "inputs" else next_inputs}
