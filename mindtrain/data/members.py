"""The member datasets of one dataset section. They are loaded once, and must agree on row length and tokenizer.

The training and held-out sides of a `validation_split` share them.
"""

import logging
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mindtrain.data.summary import Summary
from mindtrain.data.templates.base import taught_with
from mindtrain.errors import InputError, MissingInput, Problems
from mindtrain.rows import RowShape

logger = logging.getLogger(__name__)


def summary_of(dataset: Any) -> Summary | None:
    """Return a dataset's summary, or None for a user's dataset class that does not keep its source."""
    return getattr(getattr(dataset, "source", None), "summary", None)


def is_sampled(dataset: Any) -> bool:
    summary = summary_of(dataset)
    return summary is not None and summary.share_read < 1


def whole_length(dataset: Any) -> int:
    """Return how many rows a dataset has, or about how many it would have if all of its records had been read."""
    summary = summary_of(dataset)
    return round(len(dataset) / summary.share_read) if summary else len(dataset)


def refuse_size(problem: str, is_estimated: bool) -> None:
    """Raise an error about a dataset's size, or only warn if that size was estimated from a sample."""
    if not is_estimated:
        raise InputError(problem)
    logger.warning(f"A run may be refused, to judge by a sample (--all_records settles it). {problem}")


def widest(shapes: Iterable[RowShape]) -> RowShape:
    """Return the first shape, enlarged to the most documents and images of any of the shapes."""
    first, *_ = shapes = list(shapes)
    if any(shape.sequences != first.sequences for shape in shapes):
        raise InputError(
            "data_loader.handler: some datasets pack their pairs and others do not, which gives batches of two shapes. "
            "Put PackingHandler in every dataset, that of evaluation included, or in none."
        )
    most = {name: max(getattr(shape, name) for shape in shapes) for name in ("max_documents", "images")}
    return replace(first, **most)


class Members:
    """The members of a mixture. With `seq_length` and `tokenizer`, this also serves as the mixture's loader."""

    def __init__(self, datasets: dict[str, Any]) -> None:
        self.datasets = datasets
        self.reading = threading.Lock()
        """Reads take this lock, because evaluation reads the same files as training does, from another thread."""
        self._is_loaded = False
        stated = {key: each for key, each in datasets.items() if getattr(each.loader, "seq_length", None)}
        self.seq_length = _one_length(stated) if stated else None
        self.shape = widest(each.shape for each in (stated | datasets).values())

    def reshape(self, shape: RowShape) -> None:
        self.shape = shape
        for dataset in self.datasets.values():
            dataset.shape = shape

    def load(self) -> None:
        if self._is_loaded:
            return
        missing: list[str] = []
        tokenizers: dict[str, Any] = {}
        for key, dataset in self.datasets.items():
            with Problems().collect(MissingInput, missing):
                dataset.load()
                if len(self.datasets) > 1 and (tokenizer := dataset.loader.tokenizer()) is not None:
                    _require_alike(key, tokenizer, tokenizers)
                    tokenizers[key] = tokenizer
        if missing:
            raise MissingInput(*dict.fromkeys(missing))
        _one_length(self.datasets)
        self.reshape(widest(each.shape for each in self.datasets.values()))
        self._is_loaded = True

    def tokenizer(self) -> Any | None:
        """Return the tokenizer for checkpoints: that of the largest member whose tokenizer records a template."""
        by_size = sorted(self.datasets.values(), key=whole_length, reverse=True)
        found = [each for dataset in by_size if (each := dataset.loader.tokenizer()) is not None]
        return next(filter(_template_of, found), next(iter(found), None))


def _one_length(datasets: dict[str, Any]) -> int:
    (first, length), *others = ((key, dataset.shape.seq_length) for key, dataset in datasets.items())
    for key, own in others:
        if own != length:
            raise InputError(
                f"{key}: it makes rows of {own} tokens, but {first} makes rows of {length}. "
                "Give model.model_config.seq_length, and no other seq_length."
            )
    return length


def _unwrapped(tokenizer: Any) -> Any:
    """The vision loader's tokenizer is a wrapper around transformers' one."""
    return tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", tokenizer)


def _template_of(tokenizer: Any) -> tuple[str | None, Any] | None:
    tokenizer = _unwrapped(tokenizer)
    # A member with no template, such as plain completions or a corpus, leaves the choice to the other members.
    if (name := taught_with(tokenizer).get("template")) in (None, "none"):
        return None
    return name, None if name == "alpaca" else tokenizer.chat_template


def _require_alike(key: str, tokenizer: Any, earlier: dict[str, Any]) -> None:
    template = _template_of(tokenizer)
    for place, (other_key, other) in enumerate(earlier.items()):
        # The earlier vocabularies are all equal, and a large one is slow to list, so only the first is compared.
        if not place and _unwrapped(tokenizer).get_vocab() != _unwrapped(other).get_vocab():
            raise InputError(
                f"{key}: its tokenizer has another vocabulary than that of {other_key}, so one id would stand for "
                "two tokens. Give every member the same tokenizer."
            )
        if template and (theirs := _template_of(other)) and template != theirs:
            difference = (
                f"it is taught with another chat_template than {other_key} is"
                if template[0] == theirs[0]
                else f"it is taught with the template '{template[0]}', and {other_key} with '{theirs[0]}'"
            )
            raise InputError(f"{key}: {difference}. A checkpoint is prompted in one way, so give both the same one.")
