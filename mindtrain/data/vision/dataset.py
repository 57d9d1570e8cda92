"""Rows for next-token prediction, with the images that their tokens may look at."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from mindtrain import registry
from mindtrain.data.causal import FILLER, CausalLanguageModelDataset
from mindtrain.data.digests import digest_of_files
from mindtrain.data.source import DataSource
from mindtrain.data.vision.decoding import Decoder
from mindtrain.data.vision.loader import BaseMultiModalDataLoader, RecordImages, require_vision_model
from mindtrain.data.vision.processor import ImageColumns
from mindtrain.errors import InputError
from mindtrain.rows import Batch

VisionBatch = namedtuple("VisionBatch", Batch._fields + ImageColumns._fields)  # type: ignore[misc]
_ROWS_FINGERPRINTED = 64


@registry.register("dataset")
class ModalToTextSFTDataset(CausalLanguageModelDataset):
    columns = VisionBatch._fields
    loader: BaseMultiModalDataLoader

    def __init__(self, source: DataSource) -> None:
        require_vision_model(source, f"{source.key}_task.type")
        # The image token can be read, but never predicted.
        super().__init__(replace(source, vocab_size=source.model.embedding_rows))
        if not isinstance(self.loader, BaseMultiModalDataLoader):
            raise InputError(f"{source.key}.data_loader.type: images are read by BaseMultiModalDataLoader.")
        self.loader.has_image_reader = True
        self.shape = replace(self.shape, images=self.loader.processor.max_images or 1)

    def load(self) -> None:
        super().load()
        processor, source = self.loader.processor, self.source
        self.shape = replace(self.shape, images=processor.max_images or max(self.loader.most_images, 1))
        self.decoder = Decoder(processor.tiling, self.images_of, source.workers, source.uses_processes)

    def images_of(self, row: int) -> RecordImages:
        return self.loader.images_of(self.rows.place(row)[0])

    def _contents(self) -> list[object]:
        paths = [self.images_of(row).paths for row in range(len(self))]
        pixels = digest_of_files([path for own in paths for path in own], self.source.workers)
        statistics = [list(map(float, self.loader.processor.settings[name])) for name in ("image_mean", "image_std")]
        return [*super()._contents(), pixels, list(map(len, paths)), statistics]

    def sampled_fingerprint(self) -> str:
        """Also changes with the names of the images of a spread of rows."""
        digest = xxhash.xxh3_64(super().sampled_fingerprint().encode())
        for row in np.linspace(0, len(self) - 1, _ROWS_FINGERPRINTED).astype(int):
            digest.update(repr([path.name for path in self.images_of(row).paths]).encode())
        return digest.hexdigest()

    def show(self, row: int) -> str:
        return super().show(row) + "".join(f"\n  with {str(path)!r}" for path in self.images_of(row).paths)

    def expect(self, rows: Sequence[int]) -> None:
        """Start decoding the images of the rows that will be asked for next."""
        self.decoder.expect(row for row in rows if row != FILLER)

    def batch(self, rows: Sequence[int], step_rows: np.ndarray, step: int | None = None) -> Any:
        text = super().batch(rows, step_rows, step)
        is_image, images = np.zeros(text.input_ids.shape, bool), {}
        if real := [row for row in rows if row != FILLER]:
            # An image whose token was cut off with the end of its row is left out.
            is_image, images = text.input_ids == self.loader.tokenizer().image_token_id, self.decoder.take(real)
        columns = self.loader.processor.columns(is_image, [images.get(row, []) for row in rows], self.shape.images)
        return VisionBatch._make((*text, *columns))
