"""Statistics of a dataset's records, such as how many were dropped or cut.

Each stage of the pipeline adds to them, and they are cached along with the prepared rows.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

_PERCENTILES = (50, 90, 99, 100)
_FIELDS_NAMED = 40


class Summary(BaseModel):
    records: int = 0
    """The number of records that were read. The first stage that iterates over them sets it."""
    share_read: float = 1
    """The share of the data that was read. It is below 1 if only a sample was prepared."""
    forms: Counter[str] = Field(default_factory=Counter)
    unused_fields: Counter[str] = Field(default_factory=Counter)
    dropped: Counter[str] = Field(default_factory=Counter)
    """Counts by reason. Each reason completes "3 of 10 records were dropped, because ..."."""
    first_dropped: dict[str, str] = {}
    """For each reason, where the first such record is."""
    cut: int = 0
    notes: Counter[str] = Field(default_factory=Counter)
    """Counts by remark. Each remark completes "in 3 records, ..."."""
    lengths: Counter[int] = Field(default_factory=Counter)
    """How many samples have each number of tokens, before any cut."""
    system_prompts: list[str] = []
    """The first two different system prompts, with '' for none. That is enough to say whether all records share one."""
    description: str = ""
    """A sentence from a loader whose data is not counted in records."""
    rows: int = 0
    seq_length: int = 0
    tokens: int = 0
    targets: int = 0
    """These four describe the finished rows."""

    def drop(self, reason: str, origin: str, count: int = 1) -> None:
        self.dropped[reason] += count
        self.first_dropped.setdefault(reason, origin)

    def note_system_prompt(self, text: str) -> None:
        if len(self.system_prompts) < 2 and text not in self.system_prompts:
            self.system_prompts.append(text)

    def restore(self, saved: "Summary") -> None:
        for name, value in saved:
            setattr(self, name, value)

    def require_few_dropped(self, key: str, most: float, option: str = "") -> None:
        lost, option = self.dropped.total(), option or f"{key}.max_dropped_share"
        if lost and (lost >= self.records or lost > most * self.records):
            reasons = (f"{count:,} because {self._why(reason)}" for reason, count in self.dropped.items())
            allow = f" If that is intended, raise {option} from {most:g}." * (lost < self.records)
            whose = "a sample of" if self.share_read < 1 else "its"
            further = " Give --all_records to judge them all." * (self.share_read < 1)
            raise InputError(
                f"{key}: {lost:,} of {whose} {self.records:,} records would be dropped: "
                f"{'; '.join(reasons)}.{further}{allow}"
            )

    def log(self, key: str) -> None:
        for line in self.facts():
            logger.info(f"{key}: {line}")
        for line in self.losses():
            logger.warning(f"{key}: {line}")

    def facts(self) -> Iterator[str]:
        if self.description:
            yield self.description
        if self.forms:
            yield f"read as {', '.join(f'{form} ({count:,})' for form, count in self.forms.most_common())}."
        if self.lengths:
            median, most, nearly_all, longest = self.percentiles().values()
            yield f"lengths in tokens: median {median:,}, 90% {most:,}, 99% {nearly_all:,}, longest {longest:,}."
        if self.targets:
            supervised, padding = self.targets / self.tokens, 1 - self.tokens / (self.rows * self.seq_length)
            yield f"{supervised:.1%} of the tokens are supervised; {padding:.1%} of the rows is padding."

    def losses(self) -> Iterator[str]:
        if names := [f"{name[:60]!r}" for name, _ in self.unused_fields.most_common()]:
            more = f", and {len(names) - _FIELDS_NAMED} more" * (len(names) > _FIELDS_NAMED)
            yield f"these fields are not used: {', '.join(names[:_FIELDS_NAMED])}{more}."
        for reason, count in self.dropped.items():
            yield f"dropped {count:,} of {self.records:,} records, because {self._why(reason)}."
        if self.cut:
            yield f"cut {self.cut:,} of {self.records:,} records short at seq_length {self.seq_length}."
        for note, count in self.notes.items():
            yield f"in {count:,} of {self.records:,} records, {note}."

    def percentiles(self) -> dict[str, int]:
        lengths, counts = np.array(sorted(self.lengths.items())).T
        reached = np.cumsum(counts) * 100
        return {f"p{share}": int(lengths[np.searchsorted(reached, share * counts.sum())]) for share in _PERCENTILES}

    def as_report(self) -> dict[str, Any]:
        return self.model_dump(include={"records", "share_read", "forms", "unused_fields", "dropped", "cut"}) | {
            "length_percentiles": self.percentiles() if self.lengths else None,
            "supervised_share": self.targets / self.tokens if self.targets else None,
        }

    def _why(self, reason: str) -> str:
        return f"{reason} (the first is {self.first_dropped[reason]})"
