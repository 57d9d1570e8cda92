"""MindFormers' keys that are accepted but have no effect, and those that ask for a feature that this release lacks.

A key is written as its path in the recipe, or as `Class.key` for a key of a registered class. `model_config.key` stands
for any model's config, and `dataset.key` for either dataset section.
"""

from collections.abc import Mapping
from typing import Any

from mindtrain.config.upstream import data_keys, family_keys, generation_keys, model_keys, run_keys, text_keys
from mindtrain.config.upstream.pending import Pending
from mindtrain.errors import Problems

_TABLES = (run_keys, data_keys, generation_keys, family_keys, model_keys, text_keys)
WITHOUT_EFFECT: dict[str, str] = {key: reason for table in _TABLES for key, reason in table.WITHOUT_EFFECT.items()}
PENDING: dict[str, Pending] = {key: pending for table in _TABLES for key, pending in table.PENDING.items()}


def set_aside(values: Mapping[str, Any], key: str, owner: str, problems: Problems) -> dict[str, Any]:
    """Return a section without the keys in these tables, and report any that asks for a missing feature.

    `key` is where the section stands in the recipe, and `owner` is what the tables call it.
    """
    kept = {}
    for name, value in values.items():
        entry = f"{owner}.{name}".lstrip(".")
        if entry in PENDING and PENDING[entry].asks(value):
            problems.add(f"{key}.{name}: {PENDING[entry].feature} is not supported in this release.".lstrip("."))
        elif entry not in PENDING and entry not in WITHOUT_EFFECT:
            kept[name] = value
    return kept
