"""Writes docs/keys.md from the typed sections and the registry, and the inert keys' table in docs/mindformers.md.

A key's meaning is the first paragraph of the docstring under its field. For an argument of a constructor, it is the
entry under `Args:` in the class's docstring. A subclass inherits the meanings that it does not give itself.
"""

import functools
import json
import re
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import docstring_parser
import docstring_parser.attrdoc
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from mindtrain import registry
from mindtrain.config.decoder_dialects import ChatGlmKeys, Translated
from mindtrain.config.members import Member
from mindtrain.config.mixing import MEMBER_KEYS
from mindtrain.config.operations import OperationKeys
from mindtrain.config.schema import Component, Section
from mindtrain.config.sections import Recipe
from mindtrain.config.upstream import PENDING, WITHOUT_EFFECT
from mindtrain.data.corpus.megatron import MegatronKeys

DOCS = Path(__file__).parent.parent / "docs"
TABLE_STARTS = "<!-- scripts/make_key_reference.py writes the rest of this page. -->\n"
HEADER = """# Key reference

Every key of a recipe, with its meaning. [Recipes](recipes.md) says how files are merged and overridden, and
[MindFormers](mindformers.md#keys-accepted-without-effect) lists the keys that are accepted without effect.
`python scripts/make_key_reference.py` writes this page from the docstrings in the source.

A *row* is one sequence of a batch, and a *step* is one update of the weights. A *card* is one Ascend NPU, a *rank* is
the process that drives it, and the *host* is the machine that holds it. *CANN* is Ascend's compiler and kernel library.
A model's default applies where neither the recipe nor the pretrained folder's `config.json` gives the key.
"""


class Kind(NamedTuple):
    heading: str
    sections: str
    supplied: tuple[str, ...] = ()
    """The arguments that the run gives to a constructor, and that are therefore no keys."""


KINDS = {
    "config": Kind("Models", "`model.model_config`"),
    "loader": Kind("Loaders", "`data_loader`", ("source",)),
    "handler": Kind("Handlers", "an entry of `data_loader.handler`", ("source", "key_in_recipe")),
    "tokenizer": Kind("Tokenizers", "`tokenizer`", ("source",)),
    "transform": Kind("Transforms", "`modal_to_text_transform`", ("source",)),
    "template": Kind(
        "Templates", "`model_transform_template`", ("source", "model", "found_at", "pretrained_model_dir")
    ),
    "processor": Kind("Processors", "`processor`"),
    "dataset": Kind("Datasets", "`train_dataset_task` or `eval_dataset_task`", ("source",)),
    "task": Kind("Tasks", "`task`"),
    "trainer": Kind("Trainers", "`trainer`", ("job",)),
    "wrapper": Kind("Steps", "`runner_wrapper`", ("parts",)),
    "optimizer": Kind("Optimisers", "`optimizer`", ("weights", "kernels", "mesh")),
    "schedule": Kind("Schedules", "`lr_schedule`", ("run_steps",)),
    "callback": Kind("Callbacks", "an entry of `callbacks` or `eval_callbacks`"),
    "metric": Kind("Metrics", "`metric`"),
}
TITLES = {
    "GenerationKeys": "Generation",
    "ModelConfig": "Every model",
    "DecoderConfig": "Decoders",
    "MoeConfig": "Mixtures of experts",
    "LookaheadConfig": "Multi-token prediction",
    "GptConfig": "GPT-style models",
    "AutoTokenizer": "Tokenizers from a folder",
    "FamilyTokenizer": "Tokenizers of a family",
}
"""The heading for the keys that a base class describes. Any other table is named after the types that take it."""
WRITTEN_AS = {"vision": "vision_model.model_config"}
CHECKED_BY = {("BlendedMegatronDatasetDataLoader", "config"): MegatronKeys}
"""The arguments that a constructor takes as a plain mapping, and then checks itself."""
WORDS = {"integer": "whole number", "string": "text", "object": "mapping"}
BOUNDS = {
    "minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">",
    "maximum": "≤", "le": "≤", "exclusiveMaximum": "<", "lt": "<",
}  # fmt: skip


class Key(NamedTuple):
    name: str
    owner: type
    """The class that gives its meaning; for a nested key, that of the outermost key, so that they share a table."""
    meaning: str
    accepts: str
    default: str
    spellings: tuple[str, ...]


def accepts(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(accepts(part) for part in schema["anyOf"] if part.get("type") != "null"))
    if "const" in schema:
        return f"only `{schema['const']}`"
    if "enum" in schema:
        return listed(schema["enum"])
    if "$ref" in schema:
        return "mapping"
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


def sections_in(annotation: Any, path: str = "") -> Iterator[tuple[type[Section], str]]:
    """Yield the sections with fixed keys that a key may hold, each with `N.` before it if it stands in a list."""
    origin = typing.get_origin(annotation)
    is_section = origin is None and isinstance(annotation, type) and issubclass(annotation, Section)
    if is_section and annotation not in (Component, Member):
        yield annotation, path
    for part in typing.get_args(annotation):
        yield from sections_in(part, path + "N." * (origin is list))


@functools.cache
def described_in(cls: type) -> dict[str, str]:
    """Return the meanings that this class itself gives, by key."""
    if issubclass(cls, Section):
        found = docstring_parser.Docstring()
        docstring_parser.attrdoc.add_attribute_docstrings(cls, found)
    else:
        found = docstring_parser.parse(cls.__doc__ or "", docstring_parser.Style.GOOGLE)
    return {key.arg_name: " ".join(key.description.split("\n\n")[0].split()) for key in found.params if key.description}


def meaning_of(cls: type, name: str) -> tuple[type, str]:
    """Return the nearest class that describes a key, and what it says."""
    for base in cls.__mro__:
        is_ours = base.__module__.partition(".")[0] in ("mindtrain", cls.__module__.partition(".")[0])
        if is_ours and (meaning := described_in(base).get(name)):
            return base, meaning
    where = "a docstring under the field" if issubclass(cls, Section) else "an entry under `Args:` in its docstring"
    raise LookupError(f"The key '{name}' of {cls.__module__}.{cls.__name__} has no meaning. Add {where}.")


def fields_of(cls: type, supplied: tuple[str, ...]) -> dict[str, FieldInfo]:
    if issubclass(cls, Section):
        return cls.model_fields
    return {
        name: FieldInfo.from_annotated_attribute(CHECKED_BY.get((cls.__name__, name), hint), default)
        for name, (hint, default) in registry.constructor_arguments(cls)[0].items()
        if name not in supplied
    }


def keys_of(cls: type, supplied: tuple[str, ...] = (), prefix: str = "") -> Iterator[Key]:
    """Yield a class's keys, each followed by those that are nested in it."""
    for name, field in fields_of(cls, supplied).items():
        written, (owner, meaning) = prefix + WRITTEN_AS.get(name, field.alias or name), meaning_of(cls, name)
        hint = typing.Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
        default = (
            "required" * (name not in WRITTEN_AS)
            if field.is_required()
            else shown(field.get_default(call_default_factory=True))
        )
        spellings = tuple(other for other, own in getattr(cls, "spellings", {}).items() if own == name)
        yield Key(written, owner, meaning, accepts(TypeAdapter(hint).json_schema()), default, spellings)
        for section, path in sections_in(field.annotation):
            yield from (key._replace(owner=owner) for key in keys_of(section, prefix=f"{written}.{path}"))


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(keys: Iterable[Key]) -> str:
    lines = ["| Key | Meaning | Accepts | Default |", "|---|---|---|---|"]
    for key in keys:
        others = f" Also spelled {listed(key.spellings)}." * bool(key.spellings)
        lines.append(f"| `{key.name}` | {key.meaning}{others} | {key.accepts} | {key.default} |")
    return "\n".join(lines) + "\n"


def recipe_parts() -> Iterator[str]:
    sections: dict[type[Section], list[str]] = defaultdict(list)
    for name, field in Recipe.model_fields.items():
        for section, _ in sections_in(field.annotation):
            sections[section].append(name)
    nested = {name for names in sections.values() for name in names}
    plain = [key for key in keys_of(Recipe) if key.name.partition(".")[0] not in nested]
    yield f"## Top level\n\n{table(key for key in plain if key.owner is not OperationKeys)}"
    yield f"### Profiling, monitoring and storage\n\n{table(key for key in plain if key.owner is OperationKeys)}"
    yield "## Sections\n"
    for section, names in sorted(sections.items(), key=lambda pair: pair[1]):
        meanings = " ".join(f"`{name}`: " * (len(names) > 1) + meaning_of(Recipe, name)[1] for name in names)
        yield f"### {listed(names)}\n\n{meanings}\n\n{table(keys_of(section))}"
    others = listed(name for name in MEMBER_KEYS if name not in Member.model_fields)
    yield f"### A member of `mix`\n\n{table(keys_of(Member))}\nIt also takes these keys of its section: {others}.\n"


def built_in(kind: str) -> dict[type, list[str]]:
    """Return the package's own classes of a kind, each with the names that it is registered under."""
    names: dict[type, list[str]] = defaultdict(list)
    for name, cls in registry.registered(kind).items():
        if cls.__module__.startswith("mindtrain."):
            names[cls].append(name)
    return dict(sorted(names.items(), key=lambda pair: pair[1]))


def merged(by_type: Mapping[str, Key], named: Callable[[list[str]], str]) -> Key:
    """Return one row for a key that several types take. It names those whose choices, default or spellings differ."""

    def usual_first(values: Mapping[str, str]) -> str:
        takers = defaultdict(list)
        for name, value in values.items():
            takers[value].append(name)
        usual, *others = sorted(takers, key=lambda value: -len(takers[value]))
        differences = [f"{value or 'unset'} in {named(takers[value])}" for value in others]
        return "; ".join([usual or "unset", *differences]) if others else usual

    spelled_by: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for other in dict.fromkeys(other for key in by_type.values() for other in key.spellings):
        spelled_by[tuple(name for name, key in by_type.items() if other in key.spellings)].append(other)
    first = next(iter(by_type.values()))
    spellings = "; ".join(
        listed(others) + f" in {named(list(names))}" * (len(names) < len(by_type))
        for names, others in spelled_by.items()
    )
    return first._replace(
        meaning=first.meaning + f" Also spelled {spellings}." * bool(spellings),
        accepts=usual_first({name: key.accepts for name, key in by_type.items()}),
        default=usual_first({name: key.default for name, key in by_type.items()}),
        spellings=(),
    )


def kind_parts(kind: str) -> Iterator[str]:
    """Each key stands once, in a table with the others that the same types take."""
    (heading, sections, supplied), classes = KINDS[kind], built_in(kind)
    types = (f"`{first}`" + f" (or {listed(others)})" * bool(others) for first, *others in classes.values())
    yield f"## {heading}\n\nThe `type` of {sections}: {', '.join(types)}.\n"

    takers: dict[tuple[type, str, str], dict[str, Key]] = defaultdict(dict)
    for cls, (type_name, *_) in classes.items():
        for key in keys_of(cls, supplied):
            takers[key.owner, key.name, key.meaning][type_name] = key
    tables: dict[tuple[tuple[str, ...], str], list[dict[str, Key]]] = defaultdict(list)
    for (owner, *_), by_type in takers.items():
        tables[tuple(by_type), TITLES.get(owner.__name__, "")].append(by_type)
    links = {names: f"[{title[0].lower()}{title[1:]}](#{anchor(title)})" for names, title in tables if title}

    def named(names: list[str]) -> str:
        """A long list of types is put as a link to the table that is for just those."""
        return links.get(tuple(names), listed(names)) if len(names) > 3 else listed(names)

    for (names, title), rows in sorted(tables.items(), key=lambda pair: (-len(pair[0][0]), pair[0][0])):
        keys = table(merged(by_type, named) for by_type in rows)
        is_for_all = len(names) == len(classes)
        if title:
            yield f"### {title}\n\n" + f"For {listed(names)}.\n\n" * (not is_for_all) + keys
        else:
            yield keys if is_for_all else f"### {listed(names)}\n\n{keys}"
    if kind == "config":
        where = "These take effect through the keys above."
        yield f"### MindFormers' keys\n\nFor every decoder but Mllama. {where}\n\n{table(keys_of(Translated))}"
        yield f"### ChatGLM's keys\n\nFor `GlmConfig` and `Glm4Config`. {where}\n\n{table(keys_of(ChatGlmKeys))}"


def anchor(heading: str) -> str:
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def contents(page: str) -> str:
    def links(headings: Iterable[str]) -> str:
        return ", ".join(f"[{heading}](#{anchor(heading)})" for heading in headings)

    sections = re.findall(r"^### (`.*)", page[: page.index("\n## Models")], re.MULTILINE)
    return (
        f"- {links(['Top level'])}\n- Sections: {links(sections)}\n"
        f"- Sections whose keys depend on their `type`: {links(kind.heading for kind in KINDS.values())}\n"
    )


def key_reference() -> str:
    page = "\n".join([*recipe_parts(), *(part for kind in KINDS for part in kind_parts(kind))])
    return "\n".join([HEADER, contents(page), page])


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
        DOCS / "keys.md": key_reference(),
        DOCS / "mindformers.md": migration + TABLE_STARTS + inert_keys(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
