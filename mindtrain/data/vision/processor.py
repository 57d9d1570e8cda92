"""`MllamaProcessor`: the columns that tell the model what each image holds, and which tokens may see it."""

import functools
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mindtrain import hub, registry
from mindtrain.config.schema import Count, Number, Positive
from mindtrain.data.fields import BadRecord
from mindtrain.data.vision.chat import ChatTokenizer
from mindtrain.data.vision.tiling import Tiles, Tiling
from mindtrain.errors import InputError, MissingInput

_SETTINGS_FILE = "preprocessor_config.json"
_RELEASED = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


class ImageColumns(NamedTuple):
    """The image columns of a batch, as transformers' processor also makes them.

    The batch has B rows of S tokens. Each row has I slots for images, and each image has up to T tiles.
    """

    pixel_values: np.ndarray
    """float32 [B, I, T, 3, side, side]; 0 in unused tiles."""
    aspect_ratio_ids: np.ndarray
    """int32 [B, I]: each image's grid, from 1; 0 in an empty slot."""
    aspect_ratio_mask: np.ndarray
    """int32 [B, I, T]: 1 on the tiles in use, and on the first of an empty slot."""
    cross_attention_mask: np.ndarray
    """int32 [B, S, I, T]: 1 where a token may see a tile."""


@registry.register("template")
class MllamaProcessor:
    """Cuts images into tiles, and normalises them.

    Args:
        model: An MllamaConfig, whose vision tower sets the tiles' size and grids.
        found_at: This section's key, for errors.
        pretrained_model_dir: The folder whose preprocessor_config.json gives the mean and the deviation.
        mode: Only checked: a dataset refuses `predict`.
        image_size: Only checked: it must be the vision tower's `image_size`.
        image_mean: The red, green and blue means that are taken from pixels of 0 to 1. Unset, they are the pretrained
            folder's, or else the released model's.
        image_std: The three standard deviations that the pixels are then divided by, with the same defaults.
        max_num_images: The most images that a record may have. Unset, rows have room for the record that has most.
        max_image_tiles: Only checked: it must be the vision tower's `max_num_tiles`.
    """

    def __init__(
        self,
        model: Any,
        found_at: str,
        pretrained_model_dir: str = "",
        mode: Literal["train", "predict"] = "train",
        image_size: Count | None = None,
        image_mean: tuple[Number, Number, Number] | None = None,
        image_std: tuple[Positive, Positive, Positive] | None = None,
        max_num_images: Count | None = None,
        max_image_tiles: Count | None = None,
    ) -> None:
        self.key, self.folder, self.mode, self.max_images = found_at, pretrained_model_dir, mode, max_num_images
        vision = model.vision
        if image_size not in (None, vision.image_size):
            raise InputError(
                f"{found_at}.image_size: it is {image_size}, but the vision model's is {vision.image_size}."
            )
        if max_image_tiles not in (None, vision.max_num_tiles):
            raise InputError(
                f"{found_at}.max_image_tiles: it is {max_image_tiles}, "
                f"but the vision model's max_num_tiles is {vision.max_num_tiles}."
            )
        self.tiling, self.max_tiles = Tiling(vision.image_size, vision.grids), vision.max_num_tiles
        self._written = {name: value for name, value in zip(_RELEASED, (image_mean, image_std)) if value}

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The settings with which transformers prepares images in the same way.

        The recipe's mean and std win over the folder's.
        """
        published = self._published() if self.folder and len(self._written) < len(_RELEASED) else {}
        return (
            _RELEASED
            | published
            | self._written
            | {
                "image_processor_type": "MllamaImageProcessor",
                "processor_class": "MllamaProcessor",
                "max_image_tiles": self.max_tiles,
                "size": {"height": self.tiling.side, "width": self.tiling.side},
            }
        )

    def _published(self) -> dict[str, Any]:
        try:
            path = hub.model_folder(self.folder, (_SETTINGS_FILE,)) / _SETTINGS_FILE
            values = json.loads(path.read_bytes())
            return {name: np.broadcast_to(values[name], 3).astype(float).tolist() for name in _RELEASED}
        except (MissingInput, FileNotFoundError):
            return {}
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"pretrained_model_dir: {path} has no readable image_mean and image_std.") from None

    def chat_tokenizer(self, tokenizer: Any, key: str) -> ChatTokenizer:
        return ChatTokenizer(tokenizer, self.settings, key)

    def columns(self, is_image: np.ndarray, images: Sequence[Sequence[Tiles]], slots: int) -> ImageColumns:
        """`is_image` is [B, S], and `images` has each row's, one for each of its image tokens."""
        (rows, length), side = is_image.shape, self.tiling.side
        pixels = np.zeros((rows, slots, self.max_tiles, 3, side, side), np.float32)
        grids = np.zeros((rows, slots), np.int32)
        in_use = np.zeros((rows, slots, self.max_tiles), np.int32)
        visible = np.zeros((rows, length, slots, self.max_tiles), np.int32)
        in_use[:, :, 0] = 1
        for row, own in enumerate(images):
            places = np.flatnonzero(is_image[row])
            # An image is seen from its token until the next run of image tokens starts.
            run_starts = [*places[np.diff(places, prepend=-2) > 1], length]
            for slot, (place, image) in enumerate(zip(places, own)):
                count, stop = len(image.pixels), next(start for start in run_starts if start > place)
                pixels[row, slot, :count], grids[row, slot] = self._normalised(image.pixels), image.grid_id
                in_use[row, slot, :count] = visible[row, place:stop, slot, :count] = 1
        return ImageColumns(pixels, grids, in_use, visible)

    def _normalised(self, pixels: np.ndarray) -> np.ndarray:
        mean, std = (np.array(self.settings[name], np.float32).reshape(3, 1, 1) for name in _RELEASED)
        return (pixels / np.float32(255) - mean) / std

    def require_room(self, images: int) -> None:
        if images > (room := self.max_images or images):
            raise BadRecord(f"it has {images} images, but {self.key}.max_num_images is {room}")
