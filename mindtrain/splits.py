"""Telling training files from held-out ones by their names, so that one is never read in place of the other."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from mindtrain.errors import InputError

TRAINING = "train"
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAINING),
    **dict.fromkeys(("eval", "evaluation", "val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named_by(path: PurePath) -> str | None:
    """Return the split that a path names, if any.

    The last such word decides, as in `train/data.jsonl` and `wiki.test.raw`.
    """
    words = re.findall("[a-z]+", str(path).lower())
    named = (_SPLIT_OF_WORD.get(re.sub("(set|data)$", "", word)) for word in reversed(words))
    return next(filter(None, named), None)


def is_for_the_other_use(path: PurePath, key: str) -> bool:
    """Whether a key for training has been given a held-out file, or a key for evaluation a training file."""
    split = split_named_by(path)
    return split is not None and (split == TRAINING) == key.startswith("eval")


def by_split(folder: Path, files: Sequence[Path]) -> dict[str | None, list[Path]]:
    groups: dict[str | None, list[Path]] = {}
    for file in files:
        groups.setdefault(split_named_by(file.relative_to(folder)), []).append(file)
    return groups


def files_for(key: str, folder: Path, files: list[Path], trusts_one_split: bool = False) -> list[Path]:
    """Return the files of a folder that belong to the recipe's `key`, or raise an error if that is unclear.

    With `trusts_one_split`, a folder whose files all name the same split is read whole, whichever split that is.
    """
    groups, trains = by_split(folder, files), not key.startswith("eval")
    if set(groups) <= ({None, TRAINING} if trains else {None}) or (trusts_one_split and len(groups) == 1):
        return files
    own = [split for split in groups if (split == TRAINING) == trains]
    if None in groups or len(own) != 1:
        examples = " and ".join(str(group[0].relative_to(folder)) for group in groups.values())
        raise InputError(
            f"{key}: '{folder}' holds {examples}, so it is not clear what to {'train' if trains else 'evaluate'} on. "
            "Name the files themselves, or give them a folder of their own."
        )
    return groups[own[0]]
