"""From a recipe to `predictions.jsonl`, in one worker process."""

import contextlib
import functools
import itertools
import json
import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.config.sections import Recipe
from mindtrain.generation.decoding import Answer, Decoder
from mindtrain.generation.loading import load_decoder
from mindtrain.generation.prompts import Prompt
from mindtrain.generation.request import Request, read_request
from mindtrain.generation.streaming import Stream, text_of
from mindtrain.heartbeat import silenced
from mindtrain.parallel.device import joined_hosts
from mindtrain.terminal import printable
from mindtrain.training.job import Job
from mindtrain.training.run_folder import make_output_dir

logger = logging.getLogger(__name__)


def predict(job: Job) -> list[dict[str, Any]]:
    """Print each prompt's answer or score, write them to the output folder, and return them."""
    request = joined_hosts().patiently(functools.partial(read_request, job))
    job = request.job
    make_output_dir(job.recipe)
    decoder, results = load_decoder(job), []
    path = _new_file(job.recipe) if decoder.hosts.rank == 0 else None
    for first in range(0, len(request.prompts), decoder.batch):
        prompts = request.prompts[first : first + decoder.batch]
        batch = list(_score(decoder, prompts) if job.task.scores_texts else _answer(decoder, request, prompts, first))
        results += batch
        if path:
            with path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(result, ensure_ascii=False) + "\n" for result in batch)
    if path:
        logger.info(f"Wrote {len(results)} prediction(s) to {path}.")
    return results


def _new_file(recipe: Recipe) -> Path:
    path = recipe.output_path / "predictions.jsonl"
    if path.exists():
        names = (path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
        logger.info(
            f"Earlier predictions are kept as {path.rename(next(name for name in names if not name.exists()))}."
        )
    return path


def _score(decoder: Decoder, prompts: list[Prompt]) -> Iterator[dict[str, Any]]:
    for prompt, score in zip(prompts, decoder.scores([prompt.input_ids for prompt in prompts])):
        if decoder.predictor.rank == 0:
            print(
                f"{score:10.4f}  {printable(' | '.join(' '.join(text.split()) for text in prompt.shown.values()))}",
                flush=True,
            )
        yield prompt.shown | {"score": score if math.isfinite(score) else None}


def _answer(decoder: Decoder, request: Request, prompts: list[Prompt], first: int) -> Iterator[dict[str, Any]]:
    answers = [Answer(number, prompt.input_ids) for number, prompt in enumerate(prompts, first)]
    stream = Stream(prompts, answers, request.tokenizer, sys.stdout)
    steps = decoder.extend(answers, request.end_tokens, request.image_columns(prompts))
    # Nothing is shown until the prompts have been read, so the heartbeat may speak for that long.
    first_step = next(steps)
    with silenced() if decoder.hosts.rank == 0 else contextlib.nullcontext():
        for _ in itertools.chain([first_step], steps):
            if decoder.hosts.rank == 0:
                stream.update()
    for prompt, answer in zip(prompts, answers):
        text = text_of(answer, request.tokenizer)
        yield prompt.shown | {"answer": text, "token_ids": answer.tokens, "finish_reason": answer.finish_reason}
