"""Finding the weights of each entry of `optimizer.param_groups`. One that matches nothing that trains is an error."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from mindtrain.adapters.matching import Tensors, modules_known, whole_weights
from mindtrain.adapters.names import Names, module_of
from mindtrain.adapters.sites import is_head_tied, sites_of, targets_among
from mindtrain.config.param_groups import KEY, ParamGroup
from mindtrain.errors import InputError, Problems
from mindtrain.layers.weights import Role, stored_specs
from mindtrain.models.adaptation import new_rows_of
from mindtrain.models.base import Model

_MCORE_ROOTS = ("decoder.", "embedding.", "output_layer.")


def group_numbers(model: Model, groups: Sequence[ParamGroup]) -> dict[str, int]:
    """Return the number of the group of each trained weight that is in one, by its stored name."""
    tensors, problems = _named_tensors(model), Problems()
    trained = {name for weight in model.trainable_params() for name in stored_specs(weight)}
    trained_tensors = {name: each for name, each in tensors.items() if name in trained}
    numbers: dict[str, int] = {}
    for number, group in enumerate(groups):
        with problems.collect():
            if group.params:
                members = _by_our_patterns(group.params, f"{KEY}.{number}.params", trained_tensors, tensors)
            else:
                free = {name: each for name, each in trained_tensors.items() if not _is_theirs(groups, numbers, name)}
                members = _by_their_patterns(group, f"{KEY}.{number}.mindformers_params", free, Names(model))
            if shared := [name for name in tensors if name in members and name in numbers]:
                raise InputError(
                    f"{KEY}.{number}: it has {_described(tensors[shared[0]])}, which group {numbers[shared[0]]} has "
                    "too. A weight can be in only one group."
                )
            numbers |= dict.fromkeys(members, number)
    problems.raise_any()
    return numbers


def _is_theirs(groups: Sequence[ParamGroup], numbers: dict[str, int], name: str) -> bool:
    return name in numbers and bool(groups[numbers[name]].mindformers_params)


def _described(each: list[list[str]]) -> str:
    first, *others = dict.fromkeys(each[0][::2])
    return f"{first} (tied to {others[0]})" if others else first


def _named_tensors(model: Model) -> Tensors:
    """Return transformers' names for the model's own weights, and PEFT's for those that were added."""
    names, sites, plan = Names(model), sites_of(model), model.adaptation
    is_tied = is_head_tied(model, sites)
    added: dict[str, list[list[str]]] = {}
    for target in targets_among(sites, plan.targets):
        kind = "lora_embedding_{}" if target.site.role is Role.EMBEDDING else "lora_{}.weight"
        for name, factor in ((target.a, "A"), (target.b, "B")):
            added[name] = [[f"{module}.{kind.format(factor)}"] * 2 for module in target.site.modules]
    with_rows = [site for site in sites if site.name in plan.new_rows]
    for site in with_rows:
        modules = [each.modules[0] for each in (with_rows if is_tied else [site]) for _ in range(2)]
        added[new_rows_of(site.name)] = [[f"{module}.token_adapter.trainable_tokens_delta" for module in modules]]
    stored = (name for weight in model.get_parameters() for name in stored_specs(weight))
    return {name: added.get(name) or names.tensors(name, is_tied) for name in stored}


def _every_name(tensors: Tensors) -> Iterator[str]:
    return (name for each in tensors.values() for names in each for name in names)


def _by_our_patterns(patterns: list[str], key: str, trained: Tensors, every: Tensors) -> set[str]:
    searches, problems = [re.compile(pattern).search for pattern in patterns], Problems()
    for pattern, search in zip(patterns, searches):
        if any(map(search, _every_name(trained))):
            continue
        if frozen := next(filter(search, _every_name(every)), None):
            problems.add(f"{key}: '{pattern}' is found only in weights that do not train, such as {frozen}.")
        else:
            problems.add(f"{key}: '{pattern}' is found in no weight's name. {modules_known(pattern, trained)}")
    problems.raise_any()
    return whole_weights(trained, lambda name: any(search(name) for search in searches), key)


def _by_their_patterns(group: ParamGroup, key: str, free: Tensors, names: Names) -> set[str]:
    """As in MindFormers, only the group as a whole must match something. Its newer models' names are tried first."""
    theirs = {name: names.upstream(name) for name in _every_name(free)}
    newer = {name: [each for each in others if each.startswith(_MCORE_ROOTS)] for name, others in theirs.items()}
    older = {name: [name, *others] for name, others in theirs.items()}

    def matched(test: Callable[[str], bool], naming: dict[str, list[str]]) -> set[str]:
        return {name for name, others in naming.items() if any(map(test, others))}

    found: set[str] = set()
    for test in map(_their_test, group.mindformers_params):
        found |= matched(test, newer) or matched(test, older)
    if not found:
        example = next((module_of(others[0]) for others in reversed(theirs.values()) if others), None)
        raise InputError(
            f"{key}: {', '.join(map(repr, group.mindformers_params))} matches no weight that trains and is not in an "
            f"earlier group.{f' MindFormers has names such as {example}.' if example else ''}"
        )
    return whole_weights(free, found.__contains__, key)


def _their_test(pattern: str) -> Callable[[str], bool]:
    return lambda name: pattern in name or fnmatchcase(name, pattern)
