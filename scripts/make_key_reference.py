"""Writes docs/keys.md from the typed sections and the registry, and the inert keys' table in docs/mindformers.md."""

import itertools
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from mindtrain import registry
from mindtrain.config.members import Member
from mindtrain.config.mixing import MEMBER_KEYS
from mindtrain.config.schema import Component, Section
from mindtrain.config.sections import Recipe
from mindtrain.config.upstream import PENDING, WITHOUT_EFFECT
from mindtrain.data.corpus.megatron import MegatronKeys

DOCS = Path(__file__).parent.parent / "docs"
TABLE_STARTS = "<!-- scripts/make_key_reference.py writes the rest of this page. -->\n"
HEADER = """# Key reference

Every key, with what it accepts and its default. [Recipes](recipes.md) and the pages that it names say what each does.
`python scripts/make_key_reference.py` writes this page from the typed sections.
"""
# Kind -> its heading, and the arguments that the run supplies.
KINDS = {
    "loader": ("Loaders (`data_loader`)", {"source"}),
    "handler": ("Handlers (`data_loader.handler`)", {"source", "key_in_recipe"}),
    "tokenizer": ("Tokenizers (`tokenizer`)", {"source"}),
    "transform": ("Transforms (`modal_to_text_transform`)", {"source", "key_in_recipe"}),
    "template": ("Templates (`model_transform_template`)", {"source", "key_in_recipe"}),
    "processor": ("Processors (`processor`)", {"source"}),
    "dataset": ("Datasets (`train_dataset_task`, `eval_dataset_task`)", {"source"}),
    "task": ("Tasks (`task`)", set()),
    "trainer": ("Trainers (`trainer`)", {"job"}),
    "wrapper": ("Steps (`runner_wrapper`)", {"parts"}),
    "optimizer": ("Optimisers (`optimizer`)", {"weights", "kernels", "mesh"}),
    "schedule": ("Schedules (`lr_schedule`)", {"run_steps"}),
    "callback": ("Callbacks (`callbacks`, `eval_callbacks`)", set()),
    "metric": ("Metrics (`metric`)", set()),
}
WORDS = {"integer": "whole number", "string": "text", "object": "mapping"}
BOUNDS = {
    "minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">",
    "maximum": "≤", "le": "≤", "exclusiveMaximum": "<", "lt": "<",
}  # fmt: skip


def accepts(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(accepts(part) for part in schema["anyOf"] if part.get("type") != "null"))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "$ref" in schema:
        return "mapping with a `type`" if schema["$ref"].endswith("/Component") else "mapping"
    if schema.get("type") == "array":
        return f"list ({accepts(schema['items'])})" if schema.get("items") else "list"
    # Of two bounds at one value, the later is the stricter.
    signs = {schema[name]: sign for name, sign in BOUNDS.items() if name in schema}
    bounds = " and ".join(f"{sign} {value}" for value, sign in signs.items())
    kind = schema.get("type", "anything")
    return f"{WORDS.get(kind, kind)} {bounds}".strip()


def shown(default: Any) -> str:
    if isinstance(default, Component):
        return f"`type: {default.type}`"
    if default is None or isinstance(default, BaseModel) or default in ("", [], {}, ()):
        return ""
    return f"`{json.dumps(default) if isinstance(default, list | tuple) else default}`"


def section_in(annotation: Any) -> type[Section] | None:
    """Return the one typed section that a key holds, if its keys are fixed."""
    parts = [part for part in typing.get_args(annotation) if part is not type(None)]
    if parts:
        return section_in(parts[0]) if len(parts) == 1 and typing.get_origin(annotation) is not list else None
    is_section = isinstance(annotation, type) and issubclass(annotation, Section) and annotation is not Component
    return annotation if is_section else None


def rows(fields: dict[str, FieldInfo], spellings: dict[str, str], prefix: str = "") -> Iterator[str]:
    for name, field in fields.items():
        key = prefix + (field.alias or name)
        if inner := section_in(field.annotation):
            yield from rows(inner.model_fields, inner.spellings, f"{key}.")
            continue
        hint = typing.Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
        others = "".join(f", `{other}`" for other, own in spellings.items() if own == name)
        default = "required" if field.is_required() else shown(field.get_default(call_default_factory=True))
        yield f"| `{key}`{others} | {accepts(TypeAdapter(hint).json_schema())} | {default} |"


def table(fields: dict[str, FieldInfo], spellings: dict[str, str] | None = None) -> str:
    lines = list(rows(fields, spellings or {}))
    return "\n".join(["| Key | Accepts | Default |", "|---|---|---|", *lines]) + "\n" if lines else "No keys.\n"


def built_in(kind: str) -> dict[type, str]:
    names: dict[type, list[str]] = {}
    for name, cls in registry.registered(kind).items():
        if cls.__module__.startswith("mindtrain."):
            names.setdefault(cls, []).append(f"`{name}`")
    return dict(sorted(((cls, ", ".join(each)) for cls, each in names.items()), key=lambda pair: pair[1]))


def recipe_parts() -> Iterator[str]:
    sections: dict[type[Section], list[str]] = {}
    plain = {}
    for name, field in Recipe.model_fields.items():
        if section := section_in(field.annotation):
            sections.setdefault(section, []).append(f"`{name}`")
        else:
            plain[name] = field
    yield f"## Top level\n\n{table(plain, Recipe.spellings)}"
    for section, names in sections.items():
        yield f"### {', '.join(names)}\n\n{table(section.model_fields, section.spellings)}"
    others = ", ".join(f"`{name}`" for name in MEMBER_KEYS if name not in Member.model_fields)
    yield f"### A member of `mix`\n\n{table(Member.model_fields)}\nIt also takes these keys of its section: {others}.\n"


def model_parts() -> Iterator[str]:
    from mindtrain.models.base import ModelConfig

    shared = ModelConfig.model_fields
    yield f"## Models (`model.model_config`)\n\n### Every model\n\n{table(shared, ModelConfig.spellings)}"
    for config, names in built_in("config").items():
        assert issubclass(config, ModelConfig)
        respelled = {own for other, own in config.spellings.items() if other not in ModelConfig.spellings}
        own = {
            name: field
            for name, field in config.model_fields.items()
            if name in respelled or repr(field) != repr(shared.get(name))
        }
        yield f"### {names}\n\n{table(own, config.spellings)}"


def component_parts() -> Iterator[str]:
    for kind, (heading, supplied) in KINDS.items():
        if classes := built_in(kind):
            yield f"## {heading}\n"
        for cls, names in classes.items():
            fields = {
                name: FieldInfo.from_annotated_attribute(hint, default)
                for name, (hint, default) in registry.constructor_arguments(cls)[0].items()
                if name not in supplied
            }
            if cls.__name__ == "BlendedMegatronDatasetDataLoader":
                fields["config"] = FieldInfo.from_annotation(MegatronKeys)
            yield f"### {names}\n\n{table(fields)}"


def inert_keys() -> str:
    by_reason: dict[str, list[str]] = {}
    for key, reason in WITHOUT_EFFECT.items():
        by_reason.setdefault(reason, []).append(f"`{key}`")
    lines = [f"| {', '.join(keys)} | {reason} |" for reason, keys in by_reason.items()]
    refused = [f"| `{key}` | {feature[0].upper()}{feature[1:]} |" for key, (_, feature) in PENDING.items()]
    between = "\nThese are accepted while they ask for nothing, and otherwise refused by name.\n"
    return "\n".join(
        ["", "| Keys | Why |", "|---|---|", *lines, between, "| Key | Asks for |", "|---|---|", *refused, ""]
    )


def pages() -> dict[Path, str]:
    migration = (DOCS / "mindformers.md").read_text(encoding="utf-8").partition(TABLE_STARTS)[0]
    return {
        DOCS / "keys.md": "\n".join(itertools.chain([HEADER], recipe_parts(), model_parts(), component_parts())),
        DOCS / "mindformers.md": migration + TABLE_STARTS + inert_keys(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
