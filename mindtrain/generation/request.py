"""All that a prediction needs besides its model, worked out and checked before a device is touched."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mindtrain import registry
from mindtrain.config.sections import Dataset
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.long_texts import SPARE_TOKENS
from mindtrain.data.templates.base import TAUGHT_WITH, taught_with
from mindtrain.data.templates.choosing import NAMES
from mindtrain.data.tokenizers.classes import tokenizer_from
from mindtrain.data.tokenizers.processor import TEMPLATE_KEY
from mindtrain.data.vision.processor import ImageColumns
from mindtrain.errors import InputError, MissingInput
from mindtrain.generation.pictures import Pictures, prompt_source, prompt_template
from mindtrain.generation.prompts import Prompt, read_prompts
from mindtrain.generation.templating import PromptEncoder
from mindtrain.tasks.predicting import longest_text
from mindtrain.training.job import Job

_DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Request:
    job: Job
    """The job to run. Its rows are only as long as these prompts and their answers need."""
    tokenizer: Any
    prompts: list[Prompt]
    end_tokens: set[int]
    pictures: Pictures | None
    unread_records: int
    """How many records were left unread because `check` asked only for a sample."""

    def image_columns(self, prompts: list[Prompt]) -> ImageColumns | None:
        texts, paths = [prompt.input_ids for prompt in prompts], [prompt.shown.get("images", ()) for prompt in prompts]
        return self.pictures.columns(self.job, texts, paths) if self.pictures else None


def read_request(job: Job, sample_size: int | None = None) -> Request:
    """Read and tokenise the prompts, and refuse any that is too long."""
    recipe = job.recipe
    if not recipe.predict_data:
        raise MissingInput("predict_data: give one or more prompts, or a file of them.")
    tokenizer, template = tokenizer_and_template(job)
    pictures = Pictures(job) if job.rows.images else None
    if pictures:
        pictures.use(tokenizer)
    elif prompt_template(job):
        raise InputError(f"{TEMPLATE_KEY}: a model of {type(job.choice.config).__name__} takes no images.")
    limit, _ = longest_text(job.choice, job.task, job.layout)
    encoder = PromptEncoder(tokenizer, template, recipe.conversations, limit, pictures)
    prompts, unread_records = prompts_in("predict_data", recipe.predict_data, job, encoder, sample_size)
    encoder.summary.log("predict_data")
    ends = end_tokens_of(job, tokenizer, encoder.end_tokens)
    return request_for(job, tokenizer, prompts, ends, pictures, unread_records)


def prompts_in(
    key: str, entries: list[str], job: Job, encoder: PromptEncoder, most_records: int | None = None
) -> tuple[list[Prompt], int]:
    recipe = job.recipe
    files = FileOptions("predict_", recipe.predict_encoding, recipe.predict_columns, recipe.predict_sheet)
    encode = encoder.to_score if job.task.scores_texts else encoder.to_continue
    return read_prompts(key, entries, files, encode, vocab_size_of(job), most_records)


def vocab_size_of(job: Job) -> int:
    """This counts the tokens that a model can read, of which an image token has no logit."""
    return job.meta_model.backbone.embedding.weight.spec.shape[0]


def end_tokens_of(job: Job, tokenizer: Any, of_template: list[int]) -> set[int]:
    stated = [job.choice.config.eos_token_id, job.choice.generation.get("eos_token_id"), tokenizer.eos_token_id]
    return {token for ids in (*stated, of_template) if ids is not None for token in np.ravel(ids).tolist()}


def request_for(
    job: Job, tokenizer: Any, prompts: list[Prompt], end_tokens: set[int], pictures: Pictures | None, unread: int
) -> Request:
    """Size the job for these prompts, and refuse any that is too long."""
    config, scores = job.choice.config, job.task.scores_texts
    limit, key = longest_text(job.choice, job.task, job.layout)
    if too_long := [prompt for prompt in prompts if len(prompt.input_ids) + (not scores) > limit]:
        problem = "are too many to score" if scores else "leave no room for an answer"
        others = f" {len(too_long) - 1} more of the {len(prompts)} texts are too long." * (len(too_long) > 1)
        count = len(too_long[0].input_ids)
        raise InputError(
            f"{too_long[0].origin}: its {count}{' or more' * (count >= limit + SPARE_TOKENS)} tokens {problem}, "
            f"as {key} allows {limit} in all. Raise that key, or shorten the text.{others}"
        )
    new_tokens = config.max_new_tokens or (limit if config.max_decode_length else _DEFAULT_NEW_TOKENS)
    choice = replace(job.choice, config=config.model_copy(update={"max_new_tokens": new_tokens}))
    needed = max(len(prompt.input_ids) for prompt in prompts) + (0 if scores else new_tokens)
    images = max(job.rows.images, *(len(prompt.shown.get("images", ())) for prompt in prompts))
    rows = replace(job.rows, seq_length=min(limit, needed), images=images)
    return Request(replace(job, choice=choice, rows=rows), tokenizer, prompts, end_tokens, pictures, unread)


def tokenizer_and_template(job: Job) -> tuple[Any, str]:
    """The tokenizer is the one that the recipe names; or else the checkpoint's, or the pretrained folder's."""
    recipe, source = job.recipe, prompt_source(job)
    section = source.section
    handler = _instruction_handler(section)
    own_keys = registry.build("processor", recipe.processor, "processor").tokenizer_keys
    named = tokenizer_from(own_keys or handler.get("tokenizer"), "processor.tokenizer", source)
    if not job.saved_tokenizer:
        tokenizer = named.load()
    else:
        tokenizer = saved = tokenizer_from({"pretrained_model_dir": str(job.saved_tokenizer)}, "", source).load()
        if own_keys or section.tokenizer:
            with contextlib.suppress(MissingInput):
                tokenizer = named.load()
        if remembered := taught_with(saved):
            tokenizer.init_kwargs[TAUGHT_WITH] = remembered
            if not (own_keys or {}).get("chat_template"):
                tokenizer.chat_template = saved.chat_template
    if recipe.predict_template != "auto":
        return tokenizer, recipe.predict_template
    if (remembered_name := taught_with(tokenizer).get("template")) in NAMES:
        return tokenizer, remembered_name
    if handler and job.saved_tokenizer and not job.task.scores_texts:
        # A checkpoint of format 1 does not say how it was taught, but its recipe does.
        return tokenizer, str(handler.get("template") or "alpaca").lower()
    return tokenizer, job.task.template


def _instruction_handler(section: Dataset) -> dict[str, Any]:
    handlers = [each for each in section.data_loader.options.get("handler") or () if isinstance(each, dict)]
    return next((each for each in handlers if each.get("type") == "AlpacaInstructDataHandler"), {})
