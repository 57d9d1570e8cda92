"""Expanding a `mix` into one section for each member, and checking the keys of mixing and `validation_split`."""

from collections.abc import Iterator

from mindtrain.config.files import merge
from mindtrain.config.members import Member
from mindtrain.config.schema import parse
from mindtrain.config.sections import Dataset, Recipe
from mindtrain.config.spellings import DATA_PATHS
from mindtrain.errors import Problems, suggestion

_OF_MIXING = ("mix", "rows_per_epoch", "max_passes", "validation_split")
_OF_THE_WHOLE = (*_OF_MIXING, "drop_remainder", "repeat", "prefetch_size", "numa_enable", "modal_to_text_transform")
MEMBER_KEYS = tuple(name for name in Dataset.model_fields if name not in _OF_THE_WHOLE)
"""The keys of a dataset section in which its members may differ."""


def member_sections(section: Dataset, key: str) -> dict[str, Dataset]:
    """Return each member's merged section, by its dotted key. A section without a `mix` is its own only member."""
    shared = section.model_dump(exclude=set(_OF_MIXING))
    if not section.mix:
        return {key: parse(Dataset, shared, key)}
    sections, problems = {}, Problems()
    for index, member in enumerate(section.mix):
        place, own = f"{key}.mix.{index}", member.model_extra or {}
        problems.add(*_misplaced_keys(member, place, key))
        values = merge(shared, {name: value for name, value in own.items() if name in MEMBER_KEYS})
        with problems.collect():
            sections[place] = parse(Dataset, values | {"data_loader": member.loader_over(section.data_loader)}, place)
    problems.raise_any()
    return sections


def _misplaced_keys(member: Member, place: str, key: str) -> Iterator[str]:
    for name in member.model_extra or {}:
        if name in _OF_THE_WHOLE:
            yield f"{place}.{name}: it is the same for every member, so give it as {key}.{name}."
        elif name in (*DATA_PATHS, *("type", "path", "handler", "columns", "encoding", "shuffle", "num_samples")):
            yield f"{place}.{name}: it is a key of the loader, so give it as {place}.data_loader.{name}."
        elif name not in MEMBER_KEYS:
            yield f"{place}.{name}: unknown key. {suggestion(name, ['weight', *MEMBER_KEYS])}".strip()


def check_mixing(recipe: Recipe) -> None:
    problems = Problems()
    for key in ("train_dataset", "eval_dataset"):
        if section := getattr(recipe, key):
            problems.add(*_mix_problems(section, key))
            with problems.collect():
                member_sections(section, key)
    if recipe.eval_dataset and recipe.eval_dataset.validation_split:
        problems.add("eval_dataset.validation_split: rows are held out of train_dataset, so give it there.")
    if recipe.holds_out and recipe.has_eval_data and not recipe.predicts:
        problems.add(
            "train_dataset.validation_split: eval_dataset names data too, and a run evaluates on only one of them. "
            "Remove this key, or turn that section off with --eval_dataset None (in a recipe, `eval_dataset: null`)."
        )
    problems.raise_any()


def _mix_problems(section: Dataset, key: str) -> Iterator[str]:
    if not section.mix:
        if section.rows_per_epoch:
            yield f"{key}.rows_per_epoch: it is for a mix. To use fewer rows of one dataset, give its num_samples."
        return
    unweighted = [index for index, member in enumerate(section.mix) if member.weight is None]
    if 0 < len(unweighted) < len(section.mix):
        yield f"{key}.mix.{unweighted[0]}.weight: give every member a weight, or none of them."
    if not any(member.reads_the_data_of(section.data_loader) for member in section.mix):
        for name in filter(section.data_loader.options.get, DATA_PATHS):
            flag = f" (which --{key}_dir sets)" * (name == "dataset_dir")
            yield (
                f"{key}.data_loader.{name}: this path{flag} would not be read, because every member of {key}.mix "
                f"names its own data. Set it to None; or give it to one member, as {key}.mix.0.data_loader.{name}."
            )
