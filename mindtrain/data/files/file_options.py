"""The options that say how files of records are written: their encoding, their column names and their sheet."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mindtrain.data import fields
from mindtrain.errors import InputError, suggestion

TOKEN_COLUMNS = ("input_ids", "labels", "loss_mask", "attention_mask", "position_ids")
FIELD_NAMES = fields.KNOWN | {*fields.OTHER_MEDIA, *TOKEN_COLUMNS}
_SYNONYMS = (
    fields.MESSAGES, fields.SYSTEM, fields.QUESTION, fields.CONTEXT, fields.ANSWER, fields.CHOSEN, fields.REJECTED,
    fields.TOOLS, fields.LABEL, fields.IMAGES,
)  # fmt: skip


def folded(name: str) -> str:
    """Normalise a column's name, so that letter case, extra spaces and a byte-order mark do not matter."""
    return " ".join(name.replace("\ufeff", "").split()).lower()


def read_before(name: str) -> tuple[str, ...]:
    """Return the other names of this field that a reader tries first."""
    return next((group[: group.index(name)] for group in _SYNONYMS if name in group), ())


@dataclass(frozen=True)
class FileOptions:
    """The options are validated on construction, as far as that is possible without a file."""

    prefix: str = ""
    """What stands before these keys' names in a message: `train_dataset.data_loader.`, `predict_` or `--`."""
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """Maps a field that we read to the name of the column that holds it."""
    sheet: str | None = None
    wanted: tuple[str, ...] = ()
    """Further columns that the caller reads.

    A row that holds one of these names counts as the header, even if it has no other.
    """

    def __post_init__(self) -> None:
        problems = [f"{self.prefix}columns: {problem}" for problem in self._column_problems()]
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            problems.append(
                f"{self.prefix}encoding: '{self.encoding}' is not a text encoding. "
                "Usual ones are gbk, gb18030, big5, shift_jis, cp1252 and utf-8."
            )
        if problems:
            raise InputError(*problems)

    def _column_problems(self) -> Iterator[str]:
        taken: dict[str, str] = {}
        for name, column in self.columns.items():
            if name not in FIELD_NAMES:
                is_reversed = folded(column) in FIELD_NAMES and folded(name) not in FIELD_NAMES
                advice = self.reversal(name) if is_reversed else suggestion(folded(name), FIELD_NAMES)
                usual = "The usual ones are instruction, input, output, system, messages, chosen, rejected and text."
                yield f"'{name}' is not a field that is read. {advice or usual}"
            elif twin := next((other for other in read_before(name) if other in self.columns), None):
                advice = " What LLaMA-Factory calls 'query' is 'input' here." * (name == "query")
                yield f"'{twin}' and '{name}' are names of one field, so only one would be read.{advice}"
            elif (other := taken.setdefault(folded(column), name)) != name:
                yield f"'{other}' and '{name}' both name the column '{column}'."

    def reversal(self, name: str) -> str:
        """Return advice for an entry of `columns` that was written from the column to the field."""
        sign = "=" if self.prefix == "--" else ": "
        return f"The mapping looks reversed: write the field first, as in `{folded(self.columns[name])}{sign}{name}`."
