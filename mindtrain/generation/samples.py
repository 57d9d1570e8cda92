"""Sample generations: a few answers at each evaluation, for a person to read."""

import json
import logging
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.manifest import write_atomically
from mindtrain.config.samples import KEY
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.fields import BadRecord
from mindtrain.data.templates.base import taught_with
from mindtrain.data.templates.chat_program import HERE
from mindtrain.data.templates.choosing import NAMES
from mindtrain.errors import InputError
from mindtrain.generation.decoding import Answer
from mindtrain.generation.pictures import Pictures
from mindtrain.generation.prompts import Prompt
from mindtrain.generation.questions import answering_job, eval_dataset_of, read_questions, tokenizer_of
from mindtrain.generation.request import Request, end_tokens_of, prompts_in, request_for
from mindtrain.generation.streaming import GrowingText, decoded, opening_of
from mindtrain.generation.templating import PromptEncoder
from mindtrain.tasks.predicting import longest_text
from mindtrain.terminal import printable
from mindtrain.training.datasets import TRAIN
from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

_LOGGED_CHARACTERS = 200
"""Of a prompt. The file has all of it."""


@dataclass(frozen=True)
class SampleRequest:
    request: Request
    template: str

    def write(self, answers: Sequence[Answer], path: Path) -> None:
        lines = []
        for prompt, answer in zip(self.request.prompts, answers):
            text = GrowingText(answer, self.request.tokenizer, opening_of(self.template)).more()
            shown = {"prompt": prompt.question} | prompt.shown
            lines.append(shown | {"answer": text, "finish_reason": answer.finish_reason})
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
        described = "".join(f"\n{_described(line)}" for line in lines)
        logger.info(printable(f"Samples, which are also in {path}:{described}"))


def _described(line: dict[str, Any]) -> str:
    """Every line is indented, so that a tool which reads the log never takes a model's text for a line of ours."""
    question = " ".join(line["prompt"].split())
    question = question if len(question) <= _LOGGED_CHARACTERS else f"...{question[-_LOGGED_CHARACTERS:]}"
    answer = (line["answer"].strip() or "[empty]") + " [cut]" * (line["finish_reason"] == "length")
    return f"  > {question}\n{textwrap.indent(answer, '    ')}"


def read_samples(job: Job, chip: str) -> SampleRequest:
    """Read and check the samples' prompts, worded as the model is being taught. No device is touched."""
    recipe, keys = job.recipe, job.recipe.eval_samples
    config = job.choice.config.model_copy(update={"max_new_tokens": keys.max_new_tokens})
    job = replace(job, choice=replace(job.choice, config=config))
    second = answering_job(job, chip)
    tokenizer = tokenizer_of(job.datasets[TRAIN] if TRAIN in job.datasets else eval_dataset_of(job), second)
    pictures = Pictures(second) if second.rows.images else None
    if pictures:
        pictures.use(tokenizer)
    taught = taught_with(tokenizer)
    template = recipe.predict_template if recipe.predict_template != "auto" else taught.get("template")
    template = template if template in NAMES else job.task.template
    limit, _ = longest_text(second.choice, second.task, second.layout)
    encoder = PromptEncoder(tokenizer, template, recipe.conversations, limit, pictures, taught.get("system", ""))

    prompts: list[Prompt] = []
    ends: set[int] = set()
    if keys.prompts:
        prompts, _ = prompts_in(f"{KEY}.prompts", keys.prompts, second, encoder)
    if keys.count:
        try:
            questions = read_questions(job, chip, keys.count, are_scored=False)
        except InputError as error:
            raise type(error)(*(f"{KEY}.count: {problem}" for problem in error.problems)) from None
        before, after = _around_a_question(encoder)
        for prompt, reference in zip(questions.request.prompts, questions.references):
            asked = prompt.shown["prompt"]
            bare = asked.removeprefix(before).removesuffix(after) if asked.startswith(before) else asked
            prompts.append(
                Prompt(
                    prompt.origin, prompt.shown | {"prompt": bare or asked, "reference": reference}, prompt.input_ids
                )
            )
        ends = questions.request.end_tokens
    ends |= end_tokens_of(second, tokenizer, encoder.end_tokens)
    return SampleRequest(request_for(second, tokenizer, prompts, ends, pictures, 0), template)


def _around_a_question(encoder: PromptEncoder) -> tuple[str, str]:
    """Return what the template writes before and after a lone question, which a reader need not see."""
    try:
        ids = encoder.to_answer(Conversation([Turn("user", HERE, context="")]))
    except BadRecord:
        return "", ""
    before, found, after = decoded(ids, encoder.tokenizer, keeps_special=True).partition(HERE)
    return (before, after) if found else ("", "")
