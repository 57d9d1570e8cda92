"""Prompts with pictures, and the columns that they add to each call of the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain import registry
from mindtrain.config.schema import Component, parse, with_default_type
from mindtrain.config.sections import Dataset
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.processor import TEMPLATE_KEY
from mindtrain.data.vision.processor import ImageColumns
from mindtrain.rows import Prompts
from mindtrain.training.job import Job
from mindtrain.training.vocabulary import tokenizer_settings

_KEY = "train_dataset.modal_to_text_transform.model_transform_template"


def prompt_source(job: Job) -> DataSource:
    """Return the `source` that a tokenizer or a template is given for prompts. It stands for the training data."""
    section = job.recipe.train_dataset or Dataset(data_loader=Component(type="MindDataset"))
    config, settings = job.choice.config, tokenizer_settings(job.recipe, job.choice)
    return DataSource("train_dataset", section, config.vocab_size, **settings, model=config)


def prompt_template(job: Job) -> Component | None:
    """Return the `model_transform_template` of the recipe's `processor`, if it has one."""
    return getattr(registry.build("processor", job.recipe.processor, "processor"), "template", None)


class Pictures:
    """Prepares the pictures of prompts as the recipe's `processor` says, or else as those of its training data."""

    def __init__(self, job: Job) -> None:
        section, saved = job.recipe.train_dataset, job.saved_tokenizer
        transform = section.modal_to_text_transform if section else None
        named = transform.options.get("model_transform_template") if transform else None
        keys = with_default_type(named or {}, job.choice.config.image_processor)
        own = prompt_template(job)
        template, key = (own, TEMPLATE_KEY) if own else (parse(Component, keys, _KEY), _KEY)
        folder = str(saved or job.recipe.pretrained_model_dir)
        provided = {"model": job.choice.config, "found_at": key, "pretrained_model_dir": folder}
        self.processor = registry.build("template", template, key, source=prompt_source(job), **provided)
        self._limits_images = own is not None
        """The training data's `max_num_images` only sizes its own rows, so it does not limit a prompt."""

    def use(self, tokenizer: Any) -> None:
        self.chat = self.processor.chat_tokenizer(tokenizer, "train_dataset.tokenizer")

    def find(self, names: Sequence[str], folder: Path) -> list[str]:
        """Return the pictures' paths. A bad picture is named here, before anything compiles."""
        if self._limits_images:
            self.processor.require_room(len(names))
        paths = [folder / Path(name).expanduser() for name in names]
        for path in paths:
            self.processor.tiling.read(path)
        return list(map(str, paths))

    def columns(
        self, job: Job, texts: Sequence[Sequence[int]] = (), paths: Sequence[Sequence[str]] = ()
    ) -> ImageColumns:
        """Return a whole batch's columns, for texts of the greatest length. Rows beyond `texts` are empty."""
        is_image = np.zeros((job.layout.global_batch, job.rows.seq_length), bool)
        for row, text in zip(is_image, texts):
            row[: len(text)] = np.equal(text, self.chat.image_token_id)
        tiles = [[self.processor.tiling.read(Path(path)) for path in own] for own in paths]
        return self.processor.columns(is_image, tiles, job.rows.images)


def with_images(prompts: Prompts, images: ImageColumns | None, has_pixels: bool) -> tuple[np.ndarray, ...]:
    """Decode reads the pictures' keys and values from the cache, so it is not sent their pixels."""
    if images is None:
        return prompts
    mask = images.cross_attention_mask[np.arange(len(prompts.position_ids))[:, None], prompts.position_ids]
    pixels = (images.aspect_ratio_mask, images.pixel_values) if has_pixels else ()
    return (*prompts, mask, images.aspect_ratio_ids, *pixels)
