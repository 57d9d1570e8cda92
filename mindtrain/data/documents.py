"""Document boundaries in pretraining rows: resetting positions and masking the loss at each end-of-document token."""

from dataclasses import dataclass

import numpy as np

from mindtrain.data.samples import Sample
from mindtrain.data.source import DataSource, Loader
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED


@dataclass(frozen=True)
class Boundaries:
    eod_id: int
    resets: bool
    """Whether positions restart after each separator, which also keeps attention from crossing it."""
    masks_loss: bool
    """Whether a separator has no loss, so that it is not trained to predict the next document's first token."""

    def apply(self, sample: Sample) -> Sample:
        ids, targets, positions = sample
        is_separator = ids == self.eod_id
        if self.masks_loss:
            targets = np.where(is_separator, IGNORED, targets)
        if self.resets:
            places = np.arange(len(ids))
            starts = np.maximum.accumulate(np.where(np.roll(is_separator, 1), places, 0))
            positions = np.minimum(positions, places - starts)
        return Sample(ids, targets, positions)


def boundary_switches(source: DataSource, loader: Loader) -> tuple[bool, bool]:
    """Return `resets` and `masks_loss`.

    The dataset section or its loader may turn on either, and the model's config the first.
    """
    section = source.section
    resets, masks_loss = source.eod_reset or loader.eod_reset, loader.eod_mask_loss
    for key, own, asked in (
        ("eod_reset", section.eod_reset, resets),
        ("eod_mask_loss", section.eod_mask_loss, masks_loss),
    ):
        if own is False and asked:
            other = "model.model_config" if key == "eod_reset" and source.eod_reset else "data_loader.config"
            raise InputError(f"{source.key}.{key}: it is False, but {other} asks for it. Set it in one place.")
    return bool(section.eod_reset or resets), bool(section.eod_mask_loss or masks_loss)


def find_boundaries(source: DataSource, loader: Loader) -> Boundaries | None:
    """Return how documents are separated, if that is asked for.

    Call it after `load`, because a loader may read the separator's id from its files.
    """
    resets, masks_loss = boundary_switches(source, loader)
    if not resets and not masks_loss:
        return None
    stated, known = source.section.eod_id, loader.eod_id
    if stated is not None and known is not None and stated != known:
        raise InputError(f"{source.key}.eod_id: it is {stated}, but the data's documents end with {known}.")
    if (eod_id := known if stated is None else stated) is None:
        raise InputError(
            f"{source.key}.eod_id: give the id that ends each document in this data; its files do not say. "
            "PanGu-alpha's tools have used 3, 6, 8 and 9."
        )
    if eod_id >= source.vocab_size:
        raise InputError(f"{source.key}.eod_id: {eod_id} is outside the model's vocab_size of {source.vocab_size}.")
    return Boundaries(eod_id, resets, masks_loss)
