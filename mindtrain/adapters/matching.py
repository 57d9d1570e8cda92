"""Finding the weights and modules that a recipe's names and patterns mean. One that matches nothing is an error."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from mindtrain.adapters.sites import Site
from mindtrain.config.adapters import ALL_LINEAR, KEY, PetConfig
from mindtrain.errors import InputError, Problems
from mindtrain.layers.weights import Role
from mindtrain.typos import likely_meant

Tensors = Mapping[str, list[list[str]]]
"""For each of our weights, the names of each of its tensors in transformers."""
_Test = Callable[[str], object]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _listed(entry: str, names: Iterable[str], example: str) -> str:
    known = list(dict.fromkeys(names))
    meant = likely_meant(entry, known)
    return f"{f'Did you mean {meant!r}? ' if meant else ''}The model has {', '.join(known)}, as in {example}."


def _tests(written: list[str] | str) -> Iterator[tuple[str, _Test, _Test]]:
    """Yield each entry, with its test of one of PEFT's names and its test of one of MindFormers'."""
    if isinstance(written, list):
        for entry in written:
            ends = re.compile(rf"(.*\.)?{re.escape(entry)}").fullmatch
            yield entry, ends, ends
        return
    # Each alternative of a plain pattern is a target of its own, so that a slip in one is noticed.
    for entry in [written] if re.search(r"[(\[]|\\\|", written) else filter(None, written.split("|")):
        yield entry, *_tests_of_pattern(re.compile(entry))


def _tests_of_pattern(pattern: re.Pattern[str]) -> tuple[_Test, _Test]:
    """MindFormers matches the start of a cell's own name."""
    return (
        lambda name: pattern.fullmatch(name) or pattern.fullmatch(_last(name)),
        lambda name: pattern.fullmatch(name) or pattern.match(_last(name)),
    )


def _modules_meant(written: list[str] | str, key: str, sites: list[Site]) -> set[tuple[str, str]]:
    """Return pairs of a site's name and one of its modules."""
    found, problems = set(), Problems()
    for entry, in_peft, in_mindformers in _tests(written):
        if entry.lower() == ALL_LINEAR:
            own = {(site.name, module) for site in sites if site.role is Role.MATRIX for module in site.modules}
        else:
            own = {(site.name, module) for site in sites for module in site.modules if in_peft(module)}
        own = own or {(site.name, site.modules[0]) for site in sites if any(map(in_mindformers, site.other_modules))}
        if not own:
            known = _listed(entry, (_last(site.modules[0]) for site in sites), sites[len(sites) > 1].modules[0])
            problems.add(f"{KEY}.{key}: '{entry}' matches no linear layer or embedding. {known}")
        found |= own
    problems.raise_any()
    return found


def chosen_sites(config: PetConfig, sites: list[Site]) -> list[Site]:
    meant = _modules_meant(config.target_modules, "target_modules", sites)
    meant -= _modules_meant(config.exclude_modules, "exclude_modules", sites)
    return _whole_sites(sites, meant, "target_modules")


def imported_sites(modules: frozenset[str], sites: list[Site]) -> list[Site]:
    """Return the sites of an adapter's modules. An older release of transformers may have named them."""
    meant = {(site.name, module) for site in sites for module in site.modules if module in modules}
    meant |= {(site.name, site.modules[0]) for site in sites if modules.intersection(site.other_modules[:1])}
    known = {name for site in sites for name in (*site.modules, *site.other_modules[:1])}
    if unknown := sorted(modules - known):
        raise InputError(
            f"{KEY}.adapter_dir: it adapts {unknown[0]}, which is no linear layer or embedding of this model. "
            "Check that pretrained_model_dir is the model that it was trained on."
        )
    return _whole_sites(sites, meant, "adapter_dir")


def _whole_sites(sites: list[Site], meant: set[tuple[str, str]], key: str) -> list[Site]:
    chosen = []
    for site in sites:
        left_out = [module for module in site.modules if (site.name, module) not in meant]
        if not left_out:
            chosen.append(site)
        elif len(left_out) < len(site.modules):
            raise InputError(
                f"{KEY}.{key}: it leaves out {left_out[0]}, but not that matrix of every other expert. "
                "A layer's experts are adapted together."
            )
    return chosen


def frozen_by(patterns: list[str], tensors: Tensors) -> set[str]:
    """Return our names of the weights in whose Hugging Face names one of the patterns is found."""
    every = [name for each in tensors.values() for names in each for name in names]
    searches = [re.compile(pattern).search for pattern in patterns]
    problems = [
        f"freeze: '{pattern}' is found in no weight's name. {modules_known(pattern, tensors)}"
        for pattern, search in zip(patterns, searches)
        if not any(map(search, every))
    ]
    if problems:
        raise InputError(*problems)
    return whole_weights(tensors, lambda name: any(search(name) for search in searches), "freeze")


def saved_by(entries: list[str], tensors: Tensors) -> tuple[set[str], list[str]]:
    """Return our names of the weights in these modules, and the modules' whole names. A module may hold others."""
    if not entries:
        return set(), []
    key, endings = f"{KEY}.modules_to_save", tuple(f".{entry}" for entry in entries)
    modules = dict.fromkeys(
        module for each in tensors.values() for names in each for name in names[::2] for module in _modules_above(name)
    )
    for entry, ending in zip(entries, endings):
        if not any(f".{module}".endswith(ending) for module in modules):
            raise InputError(f"{key}: the model has no module '{entry}'. {modules_known(entry, tensors)}")
    found = {module for module in modules if f".{module}".endswith(endings)}
    outermost = [module for module in found if found.isdisjoint(_modules_above(module))]
    return whole_weights(tensors, lambda name: not found.isdisjoint(_modules_above(name)), key), outermost


def _modules_above(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def modules_known(entry: str, tensors: Tensors) -> str:
    names = [names[0] for each in tensors.values() for names in each[:2]]
    return _listed(entry, (_last(name.rpartition(".")[0]) for name in names), names[len(names) // 2])


def whole_weights(tensors: Tensors, test: _Test, key: str) -> set[str]:
    found = set()
    for weight, each in tensors.items():
        matches = [any(map(test, names)) for names in each]
        if all(matches):
            found.add(weight)
        elif any(matches):
            raise InputError(
                f"{key}: it matches {each[matches.index(True)][0]} but not {each[matches.index(False)][0]}, "
                "and the two are held as one weight. Match both, or neither."
            )
    return found
