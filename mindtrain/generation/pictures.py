"""Prompts with pictures, and the columns that they add to each call of the model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain import registry
from mindtrain.config.schema import Component, parse
from mindtrain.data.fields import BadRecord
from mindtrain.data.source import Record
from mindtrain.data.vision.annotations import Conversation, conversation_of
from mindtrain.data.vision.processor import ImageColumns
from mindtrain.rows import Prompts
from mindtrain.training.job import Job

_KEY = "train_dataset.modal_to_text_transform.model_transform_template"
_NO_ANSWER = {"role": "assistant", "content": ""}


def _question(record: Record) -> Conversation:
    """An annotation's last answer is left out, so an evaluation file can be asked as it is."""
    name = next((name for name in ("messages", "conversations") if isinstance(record.get(name), list)), None)
    if name is None:
        asked = next((record[key] for key in ("prompt", "text", "instruction") if record.get(key) is not None), None)
        name, record = "messages", {**record, "messages": [{"role": "user", "content": asked}]}
    turns, images = conversation_of({**record, name: [*record[name], _NO_ANSWER]})
    while turns and turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    if not turns:
        raise BadRecord("it asks nothing")
    return Conversation(turns, images)


class Pictures:
    """Prepares them as the recipe's training data does."""

    def __init__(self, job: Job) -> None:
        section, saved = job.recipe.train_dataset, job.saved_tokenizer
        transform = section.modal_to_text_transform if section else None
        keys = (transform.options.get("model_transform_template") if transform else None) or {"type": "MllamaProcessor"}
        folder = str(saved or job.recipe.pretrained_model_dir)
        self.job = job
        self.processor = registry.build(
            "template",
            parse(Component, keys, _KEY),
            _KEY,
            model=job.choice.config,
            found_at=_KEY,
            pretrained_model_dir=folder,
        )

    def use(self, tokenizer: Any) -> None:
        self.chat = self.processor.chat_tokenizer(tokenizer, "train_dataset.tokenizer")

    def encode(self, record: Record, folder: Path) -> Iterator[tuple[dict[str, Any], list[int]]]:
        turns, images = _question(record)
        paths = [str(folder / Path(image).expanduser()) for image in images]
        for path in paths:
            self.processor.tiling.read(Path(path))  # a bad picture is named before anything compiles
        yield {"messages": turns, "images": paths}, self.chat.prompt(turns).tolist()

    def columns(self, texts: Sequence[Sequence[int]] = (), paths: Sequence[Sequence[str]] = ()) -> ImageColumns:
        """Return a whole batch's columns, for texts of the greatest length. Rows beyond `texts` are empty."""
        is_image = np.zeros((self.job.layout.global_batch, self.job.rows.seq_length), bool)
        for row, text in zip(is_image, texts):
            row[: len(text)] = np.equal(text, self.chat.image_token_id)
        tiles = [[self.processor.tiling.read(Path(path)) for path in own] for own in paths]
        return self.processor.columns(is_image, tiles, self.job.rows.images)


def with_images(prompts: Prompts, images: ImageColumns | None, has_pixels: bool) -> tuple[np.ndarray, ...]:
    """Decode reads the pictures' keys and values from the cache, so it is not sent their pixels."""
    if images is None:
        return prompts
    mask = images.cross_attention_mask[np.arange(len(prompts.position_ids))[:, None], prompts.position_ids]
    pixels = (images.aspect_ratio_mask, images.pixel_values) if has_pixels else ()
    return (*prompts, mask, images.aspect_ratio_ids, *pixels)
