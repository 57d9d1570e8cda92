"""Taking the faulty keys out of a recipe, so that the rest can be checked in the same run.

Each problem starts with the dotted key that it is about, which is how that key is found. A mended recipe is only ever
checked, and never run.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_ABOUT_A_KEY = re.compile(r"(?P<key>[^\s:]+): (?P<fault>.*)", re.DOTALL)
_OF_ONE_VALUE = re.compile(r"unknown key|(\w+ )?should |.* is not supported in this release")
_MEANT = re.compile(r"unknown key\. Did you mean '(\w+)'")


@dataclass(frozen=True)
class Mended:
    values: dict[str, Any]
    unsettled: frozenset[str]
    """The names of the known keys that were taken out, and so have their defaults in place of what was meant."""

    def independent(self, problems: Iterable[str]) -> list[str]:
        """Return the problems of the mended recipe, without those that may only follow from the mending."""
        if not self.unsettled:
            return list(problems)
        mentions = re.compile(rf"\b({'|'.join(map(re.escape, self.unsettled))})\b|is required")
        return [problem for problem in problems if not mentions.search(problem)]


def mend(values: Mapping[str, Any], problems: Iterable[str], at_any_cost: bool = False) -> Mended | None:
    """Return the values with mistyped keys renamed and other faulty ones left out, or None if there are none.

    Only a fault of one value is mended, unless `at_any_cost` asks to drop whatever section or list holds a problem.
    """
    mended, unsettled, has_changed = copy.deepcopy(dict(values)), set(), False
    for found in filter(None, map(_ABOUT_A_KEY.match, problems)):
        path, fault = found["key"].split("."), found["fault"]
        holder, name, is_exact = _nearest(mended, path)
        if holder is None or not (at_any_cost or (is_exact and name != "type" and _OF_ONE_VALUE.match(fault))):
            continue
        value, has_changed = holder.pop(name), True
        if is_exact and (meant := _MEANT.match(fault)):
            holder.setdefault(meant[1], value)
        elif not fault.startswith("unknown key"):
            unsettled.add(name)
    return Mended(mended, frozenset(unsettled)) if has_changed else None


def _nearest(values: dict[str, Any], path: list[str]) -> tuple[dict[str, Any] | None, str, bool]:
    """Return the last mapping on the path that has its next key, that key, and whether it ends the path.

    An item of a list is never taken out alone, because the later ones would be reported under the wrong numbers.
    """
    node: Any = values
    holder, name, depth = None, "", 0
    for number, part in enumerate(path, 1):
        if isinstance(node, dict) and part in node:
            holder, name, depth, node = node, part, number, node[part]
        elif isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
        else:
            break
    return holder, name, depth == len(path)
