"""The entries of a dataset's `mix`.

Each is merged over the section that lists it, which gives a whole dataset section.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from mindtrain.config.files import merge
from mindtrain.config.schema import Component, Number, Section
from mindtrain.config.spellings import DATA_PATHS

_OF_EVERY_LOADER = ("shuffle", "num_samples")


class Member(Section):
    """One entry of `mix`. Its other keys are those of a dataset section, and are validated after the merge."""

    model_config = ConfigDict(extra="allow")

    weight: Annotated[Number, Field(ge=1e-9, le=1e15)] | None = None
    """The member's share of the rows, relative to the others'. With no weights, shares follow the members' sizes."""
    data_loader: dict[str, Any] = {}
    """The member's loader keys, which are merged over those of its section."""

    def reads_the_data_of(self, shared: Component) -> bool:
        return self._has_type_of(shared) and not any(_paths_in(self.data_loader))

    def loader_over(self, shared: Component) -> dict[str, Any]:
        keys = shared.model_dump()
        if not self._has_type_of(shared):
            keys = {name: value for name, value in keys.items() if name in _OF_EVERY_LOADER}
        elif not self.reads_the_data_of(shared):
            # Otherwise a shared dataset_dir would win over the member's own data_files.
            keys = {name: value for name, value in keys.items() if name not in DATA_PATHS}
        return merge(keys, self.data_loader)

    def _has_type_of(self, shared: Component) -> bool:
        return self.data_loader.get("type", shared.type) == shared.type


def _paths_in(loader: Mapping[str, Any]) -> Iterator[str]:
    """Yield the loader's keys that name data.

    `path` may be a hub dataset's name, and Megatron's paths are under `config`.
    """
    yield from (name for name in loader if name in (*DATA_PATHS, "path", "data_dir"))
    if isinstance(config := loader.get("config"), Mapping):
        yield from (name for name in config if str(name).endswith("data_path"))
