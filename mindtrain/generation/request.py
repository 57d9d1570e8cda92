"""All that a prediction needs besides its model, worked out and checked before a device is touched."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindtrain import registry
from mindtrain.config.schema import Component
from mindtrain.config.sections import Dataset
from mindtrain.data.fields import BadRecord, text_of
from mindtrain.data.long_texts import SHORT_CHARACTERS, SPARE_TOKENS, enough_of_text
from mindtrain.data.source import DataSource, Record
from mindtrain.data.tokenizers import tokenizer_from
from mindtrain.data.vision.processor import ImageColumns
from mindtrain.errors import InputError, MissingInput
from mindtrain.generation.pictures import Pictures
from mindtrain.generation.prompts import Encoded, Prompt, read_prompts, to_continue, to_score
from mindtrain.models.predicting import longest_text
from mindtrain.training.job import Job

_DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Request:
    tokenizer: Any
    prompts: list[Prompt]
    end_tokens: set[int]
    pictures: Pictures | None

    def image_columns(self, prompts: list[Prompt]) -> ImageColumns | None:
        texts, paths = [prompt.input_ids for prompt in prompts], [prompt.shown.get("images", ()) for prompt in prompts]
        return self.pictures.columns(texts, paths) if self.pictures else None


def read_request(job: Job) -> Request:
    """Read the prompts, and shorten `job.rows` to what they need."""
    recipe, config, scores = job.recipe, job.choice.config, job.choice.model_class.takes_pairs
    if not recipe.predict_data:
        raise MissingInput("predict_data: give one or more prompts, or a file of them.")
    tokenizer = _tokenizer(job)
    pictures = Pictures(job) if job.rows.images else None
    if pictures:
        pictures.use(tokenizer)

    limit, key = longest_text(job.choice, job.layout)

    def encode(record: Record, folder: Path) -> Encoded:
        record = _within_reach(record, tokenizer, limit)
        if pictures:
            return pictures.encode(record, folder)
        if record.get("images") or record.get("image"):
            raise BadRecord(f"it has a picture, which {job.choice.model_class.__name__} cannot see")
        return to_score(record, tokenizer) if scores else to_continue(record, tokenizer, recipe.predict_template)

    prompts = read_prompts(recipe.predict_data, encode, job.outline.embedding.weight.spec.shape[0])
    if too_long := [prompt for prompt in prompts if len(prompt.input_ids) + (not scores) > limit]:
        problem = "are too many to score" if scores else "leave no room for an answer"
        others = f" {len(too_long) - 1} more of the {len(prompts)} texts are too long." * (len(too_long) > 1)
        count = len(too_long[0].input_ids)
        raise InputError(
            f"{too_long[0].origin}: its {count}{' or more' * (count >= limit + SPARE_TOKENS)} tokens {problem}, "
            f"as {key} allows {limit} in all. Raise that key, or shorten the text.{others}"
        )
    new_tokens = config.max_new_tokens or (limit if config.max_decode_length else _DEFAULT_NEW_TOKENS)
    job.choice = replace(job.choice, config=config.model_copy(update={"max_new_tokens": new_tokens}))
    needed = max(len(prompt.input_ids) for prompt in prompts) + (0 if scores else new_tokens)
    images = max(job.rows.images, *(len(prompt.shown.get("images", ())) for prompt in prompts))
    job.rows = replace(job.rows, seq_length=min(limit, needed), images=images)
    stated = [config.eos_token_id, job.choice.generation.get("eos_token_id"), tokenizer.eos_token_id]
    stated += [pictures.chat.eos_token_id] if pictures else []
    end_tokens = {token for ids in stated if ids is not None for token in (ids if isinstance(ids, list) else [ids])}
    return Request(tokenizer, prompts, end_tokens, pictures)


def _within_reach(value: Any, tokenizer: Any, limit: int) -> Any:
    """A text that is far too long is refused as surely by its start, which costs much less to tokenise."""
    if isinstance(value, dict):
        return {name: _within_reach(item, tokenizer, limit) for name, item in value.items()}
    if isinstance(value, list):
        return [_within_reach(item, tokenizer, limit) for item in value]
    is_long = isinstance(value, str) and len(value) > SHORT_CHARACTERS
    return enough_of_text(text_of(value, "text"), tokenizer, limit) if is_long else value


def _tokenizer(job: Job) -> Any:
    """The one that the recipe names; or else the checkpoint's, or the pretrained folder's."""
    recipe = job.recipe
    section = recipe.train_dataset or Dataset(data_loader=Component(type="MindDataset"))
    source = DataSource(
        "train_dataset",
        section,
        job.choice.config.vocab_size,
        pretrained_model_dir=recipe.pretrained_model_dir,
        trust_remote_code=recipe.trust_remote_code,
        model=job.choice.config,
    )
    keys = registry.build("processor", recipe.processor, "processor").tokenizer_keys
    named = tokenizer_from(keys, "processor.tokenizer", source)
    if not (saved := job.saved_tokenizer):
        return named.load()
    if keys or section.tokenizer:
        with contextlib.suppress(MissingInput):
            return named.load()
    return tokenizer_from({"pretrained_model_dir": str(saved)}, "load_checkpoint", source).load()
