"""The evaluation data as prompts and their right answers, for the metrics that score generated text.

Supervised data is read by the same dataset as for a loss, so a model is asked exactly as it would be taught. Each
sample's last run of targets is the reference, and all that comes before is the prompt. MindFormers' files for these
metrics are different: `input_ids` is the padded prompt, and `labels` is the answer by itself.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.data.fields import BadRecord
from mindtrain.data.holding_out import Part
from mindtrain.data.members import summary_of
from mindtrain.data.mindrecord import MindDataset
from mindtrain.data.mixing import Mixture
from mindtrain.data.samples import Sample
from mindtrain.data.source import DataSource, Record, Records, origin_of, walk
from mindtrain.data.templates.alpaca import ANSWER_OPENS
from mindtrain.data.templates.base import taught_with
from mindtrain.data.token_columns import integers
from mindtrain.data.tokenizers.classes import tokenizer_from
from mindtrain.errors import InputError
from mindtrain.generation.pictures import Pictures
from mindtrain.generation.prompts import Prompt
from mindtrain.generation.request import Request, end_tokens_of, request_for, tokenizer_and_template
from mindtrain.generation.streaming import decoded
from mindtrain.kernels.choice import DEFAULT_CHIP
from mindtrain.parallel.layout import Layout
from mindtrain.rows import IGNORED, RowShape
from mindtrain.tasks.predicting import longest_text
from mindtrain.training.datasets import EVAL, build_datasets, require_unseen
from mindtrain.training.job import Job, with_meta_model
from mindtrain.training.recipe_metrics import in_mode

_REASONING_ENDS = "</think>"


@dataclass(frozen=True)
class Questions:
    request: Request
    """Its job is a prediction, even if the run trains."""
    references: list[str]


class _Asked(NamedTuple):
    origin: str
    prompt: list[int]
    reference: list[int]
    images: Sequence[str] = ()


def final_answer(text: str) -> str:
    """Return an answer without its reasoning, and without the role that Alpaca's template teaches a model to write."""
    return text.rpartition(_REASONING_ENDS)[2].strip().removeprefix(ANSWER_OPENS.strip()).strip()


def read_questions(
    job: Job, chip: str = DEFAULT_CHIP, sample_size: int | None = None, are_scored: bool = True
) -> Questions:
    """Read and check every question, or the first `sample_size`. No device is touched.

    Unless they `are_scored`, one whose answer is cut short is passed over, and the rest are not counted.
    """
    only_answers = job.recipe.predicts
    dataset = eval_dataset_of(job, sample_size if are_scored else None)
    records = _records_with_answers_apart(dataset)
    if records is not None and not only_answers:
        raise InputError(
            f"{EVAL}: its labels hold only each prompt's answer, so it gives no loss. Such data needs run_mode: eval, "
            "with no metric but those of generated answers."
        )
    if records is None and only_answers:
        dataset.load()
        if job.recipe.holds_out and isinstance(job.weights, Checkpoint):
            require_unseen(job.recipe, dataset, job.weights)
    job = answering_job(job, chip)

    tokenizer, pictures = tokenizer_of(dataset, job), Pictures(job) if job.rows.images else None
    taught_ends = list(taught_with(tokenizer).get("end_token_ids", ()))
    if pictures:
        pictures.use(tokenizer)
        taught_ends += pictures.chat.template.end_tokens
    ends = end_tokens_of(job, tokenizer, taught_ends)
    found = (
        _from_samples(dataset, ends, are_scored)
        if records is None
        else _from_records(records, dataset.source, tokenizer)
    )
    prompts, references = [], []
    for origin, prompt, reference, images in itertools.islice(found, sample_size):
        reference = reference[:-1] if reference and reference[-1] in ends else reference
        references.append(final_answer(decoded(reference, tokenizer)))
        if are_scored and not references[-1]:
            raise InputError(f"{origin}: its answer is empty, so there is nothing to compare with.")
        shown = {"prompt": decoded(prompt, tokenizer, keeps_special=True)} | ({"images": images} if images else {})
        prompts.append(Prompt(origin, shown, prompt))
    if all(len(prompt.input_ids) == 1 for prompt in prompts):
        raise InputError(
            f"{EVAL}: it has no prompts with answers to ask. Give instructions or conversations; "
            "or MindRecord files with both input_ids and labels, and list those in input_columns."
        )
    unread = sum(1 for _ in found) if are_scored else 0
    return Questions(request_for(job, tokenizer, prompts, ends, pictures, unread), references)


def eval_dataset_of(job: Job, sample_size: int | None = None) -> Any:
    """A job that runs as a prediction has no datasets, so one is built for it, and not yet loaded."""
    if not job.recipe.predicts:
        return job.datasets[EVAL]
    recipe = in_mode(job.recipe, "eval")
    # Held-out rows are compared with a checkpoint's by a fingerprint, which covers every record.
    datasets, problems = build_datasets(recipe, job.choice, job.task, None if recipe.holds_out else sample_size, None)
    if problems or EVAL not in datasets:  # A missing section is reported as the recipe is read.
        raise InputError(*problems)
    return datasets[EVAL]


def answering_job(job: Job, chip: str) -> Job:
    """Return the job of the model that answers. Beside a loss that is a second one, which each rank holds whole."""
    if job.recipe.predicts:
        return job
    recipe, ranks = in_mode(job.recipe, "predict"), job.layout.ranks
    batch = recipe.predict_batch_size or recipe.runner_config.batch_size
    layout = Layout(batch * ranks, 1, batch, dp=ranks)
    config = job.choice.config.model_copy(update={"offset": 0, "pp_interleave_num": None})
    job = replace(job, choice=replace(job.choice, config=config))
    rows = RowShape(longest_text(job.choice, job.task, layout)[0], images=int(job.choice.model_class.takes_images))
    job = with_meta_model(replace(job, recipe=recipe, layout=layout, rows=rows, datasets={}, samplers={}), chip)
    job.problems.raise_any()
    return job


def tokenizer_of(dataset: Any, job: Job) -> Any:
    """Text comes with the tokenizer that read it. Files of tokens take their section's, or else a prediction's."""
    if not isinstance(dataset.loader, MindDataset) and (own := dataset.loader.tokenizer()) is not None:
        return own.tokenizer if job.rows.images and hasattr(own, "image_settings") else own
    if job.recipe.eval_dataset and job.recipe.eval_dataset.tokenizer and not job.recipe.holds_out:
        return tokenizer_from(None, "", dataset.source).load()
    return tokenizer_and_template(job)[0]


def _records_with_answers_apart(dataset: Any) -> Records | None:
    """Return the records, if their labels are an answer by itself and not a copy of their tokens."""
    if not isinstance(dataset.loader, MindDataset) or not len(records := dataset.loader.load()):
        return None
    first = records[0]
    if "labels" not in first or "input_ids" not in first or "loss_mask" in first:
        return None
    ids, labels = np.ravel(first["input_ids"]), np.ravel(first["labels"])
    if dataset.source.ignore_token_id in labels:
        return None
    is_copy = len(ids) == len(labels) and (np.array_equal(ids, labels) or np.array_equal(ids[1:], labels[:-1]))
    return None if is_copy else records


def _from_records(records: Records, source: DataSource, tokenizer: Any) -> Iterator[_Asked]:
    pad_id = tokenizer.pad_token_id if source.section.pad_token_id is None else source.section.pad_token_id
    for index, record in enumerate(walk(records)):
        origin = origin_of(records, index, source)
        try:
            prompt, reference = (_unpadded(record, name, pad_id, source) for name in ("input_ids", "labels"))
        except BadRecord as problem:
            raise InputError(f"{origin}: {problem}.") from None
        yield _Asked(origin, prompt, reference)


def _unpadded(record: Record, name: str, pad_id: int | None, source: DataSource) -> list[int]:
    ids = integers(record, name)
    if name == "input_ids" and np.size(record.get("attention_mask", ())) == len(ids):
        ids = ids[integers(record, "attention_mask") != 0]
    elif pad_id is not None:
        ids = ids[: np.flatnonzero(ids != pad_id).max(initial=-1) + 1]
    if not len(ids):
        raise BadRecord(f"{name} holds only padding")
    if len(outside := ids[(ids < 0) | (ids >= source.vocab_size)]):
        raise BadRecord(f"{name} holds {outside[0]}, outside the model's vocab_size of {source.vocab_size}")
    return ids.tolist()


def _from_samples(dataset: Any, end_tokens: set[int], are_scored: bool) -> Iterator[_Asked]:
    """Each row of a mix is asked once, whatever the members' weights."""
    for part in dataset.parts if isinstance(dataset, Mixture) else [Part(EVAL, dataset, len(dataset))]:
        member, summary = part.dataset, summary_of(part.dataset)
        if not hasattr(member, "sample"):
            raise InputError(
                f"{EVAL}_task.type: a {type(member).__name__} has no answers to compare generated ones with."
            )
        advice = f"Raise seq_length from {member.shape.seq_length}, and do not pack with `truncate`."
        if are_scored and summary and summary.cut:
            raise InputError(f"{part.key}: {summary.cut:,} record(s) are cut short, and so are their answers. {advice}")
        for row in map(part.row, range(min(part.size, len(member)))):
            origin, whole = f"{part.key}, row {row + 1}", member.sample(row)
            images = list(map(str, member.images_of(row).paths)) if hasattr(member, "images_of") else []
            bounds = [*np.flatnonzero(whole.positions == 0), len(whole.positions)]
            for start, stop in zip(bounds, bounds[1:]):
                prompt, reference = _split_at_last_answer(whole.cut(start, stop))
                fills_row = stop == member.shape.seq_length and len(prompt) != 1
                is_cut = fills_row and not end_tokens.intersection(reference[-1:])
                if is_cut and are_scored:
                    raise InputError(f"{origin}: the row ends before its last answer does. {advice}")
                if reference and not is_cut:
                    yield _Asked(origin, prompt, reference, images)


def _split_at_last_answer(sample: Sample) -> tuple[list[int], list[int]]:
    is_target = sample.targets != IGNORED
    stop = np.flatnonzero(is_target).max(initial=-1) + 1
    start = np.flatnonzero(~is_target[:stop]).max(initial=-1) + 1
    # A target is the token after its place, so the token at the first target's place still belongs to the prompt.
    return (sample.input_ids[: start + 1].tolist(), sample.targets[start:stop].tolist()) if stop else ([], [])
