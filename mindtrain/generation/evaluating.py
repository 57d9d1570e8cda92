"""The answers of an evaluation: those that its metrics score, and its samples. Every rank gets the same figures."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.manifest import write_atomically
from mindtrain.errors import InputError
from mindtrain.generation.decoding import Answer, Decoder, NonFiniteLogits
from mindtrain.generation.loading import load_decoder
from mindtrain.generation.questions import Questions, final_answer, read_questions
from mindtrain.generation.request import Request
from mindtrain.generation.samples import SampleRequest, read_samples
from mindtrain.generation.second_model import SecondModel, unsplit
from mindtrain.generation.streaming import text_of
from mindtrain.heartbeat import phase
from mindtrain.parallel.host_group import HostGroup
from mindtrain.training.eval_callbacks import EvalCallbacks, EvalRun
from mindtrain.training.evaluation import save_figures
from mindtrain.training.job import Job
from mindtrain.training.recipe_metrics import answer_metrics, takes_samples
from mindtrain.training.run_folder import as_json, make_output_dir
from mindtrain.training.state import State

logger = logging.getLogger(__name__)


def prepare_answers(job: Job, chip: str, sample_size: int | None = None) -> "AnswerEvaluation | None":
    """Read all that the job's evaluations will ask, if they generate anything. No device is touched."""
    questions = read_questions(job, chip, sample_size) if answer_metrics(job.metrics) else None
    samples = read_samples(job, chip) if takes_samples(job) else None
    return AnswerEvaluation(questions, samples) if questions or samples else None


class AnswerEvaluation:
    """One model answers both the questions and the samples, so its rows are as long as the longer of them need."""

    def __init__(self, questions: Questions | None, samples: SampleRequest | None = None) -> None:
        self.questions, self.samples = questions, samples
        jobs = [asked.request.job for asked in (questions, samples) if asked]
        length, images = (max(getattr(job.rows, name) for job in jobs) for name in ("seq_length", "images"))
        self.job = replace(jobs[0], rows=replace(jobs[0].rows, seq_length=length, images=images))
        self.metrics = answer_metrics(self.job.metrics)
        if questions:
            # A metric that fails, or whose names are taken, should do so before any time is spent on generating.
            self._summarise([self._score(questions.references[0], questions.references[0])])

    def compile(self, hosts: HostGroup, chip: str | None) -> State:
        """Return the weights of the second model, which are still all zero."""
        self._second = SecondModel(self.job, hosts, chip)
        return self._second.state

    def copy_weights(self, state: State) -> None:
        self._second.copy_weights(state)

    def run(self, answers_file: Path) -> dict[str, float]:
        with unsplit():
            return self.run_with(self._second.decoder, answers_file)

    def run_with(self, decoder: Decoder, answers_file: Path) -> dict[str, float]:
        """Return the figures. The samples go in a file that is named as that of the answers is."""
        figures = self._score_answers(decoder, self.questions, answers_file) if self.questions else {}
        if self.samples:
            output = self.job.recipe.output_path
            name = answers_file.relative_to(output).as_posix().replace("answers", "samples", 1)
            self._write_samples(decoder, self.samples, output / name)
        return figures

    def _write_samples(self, decoder: Decoder, samples: SampleRequest, path: Path) -> None:
        try:
            answers = list(self._answers(decoder, samples.request, "sample"))
        except NonFiniteLogits as error:
            logger.warning(f"This evaluation has no samples. {error}")  # That is no reason to stop training.
            return
        with decoder.hosts.together():
            if decoder.hosts.rank == 0:
                samples.write(answers, path)

    def _score_answers(self, decoder: Decoder, questions: Questions, answers_file: Path) -> dict[str, float]:
        """Return the figures, and keep each question with its answer and scores in the file."""
        request, lines, scores = questions.request, [], []
        answers = self._answers(decoder, request, "question")
        for prompt, reference, answer in zip(request.prompts, questions.references, answers):
            text = text_of(answer, request.tokenizer)
            scores.append(self._score(final_answer(text), reference))
            line = {"reference": reference, "answer": text, "finish_reason": answer.finish_reason}
            lines.append(prompt.shown | line | {"scores": json.loads(as_json(_joined(scores[-1])))})
        with decoder.hosts.together():
            if decoder.hosts.rank == 0:
                answers_file.parent.mkdir(exist_ok=True)
                write_atomically(answers_file, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
        figures, cut = self._summarise(scores), sum(line["finish_reason"] == "length" for line in lines)
        described = ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
        logger.info(
            f"Evaluation: {described}, over {len(lines)} answers, of which {cut} reached the limit on their length. "
            f"They are in {answers_file}."
        )
        return {f"eval_{name}": value for name, value in (figures | {"answers": len(lines)}).items()}

    def _answers(self, decoder: Decoder, request: Request, kind: str) -> Iterator[Answer]:
        most, request = request.job.choice.config.max_new_tokens, replace(request, job=self.job)
        for first in range(0, len(request.prompts), decoder.batch):
            prompts = request.prompts[first : first + decoder.batch]
            answers = [Answer(number, prompt.input_ids) for number, prompt in enumerate(prompts, first)]
            with phase(f"answering {kind} {first + 1} of {len(request.prompts)}"):
                for _ in decoder.extend(answers, request.end_tokens, request.image_columns(prompts), most):
                    pass
            yield from answers

    def _score(self, answer: str, reference: str) -> list[dict[str, float]]:
        return [metric.score(answer, reference) for metric in self.metrics]

    def _summarise(self, scores: Sequence[list[dict[str, float]]]) -> dict[str, float]:
        by_metric = [metric.summarise(own) for metric, own in zip(self.metrics, zip(*scores))]
        model = self.job.meta_model
        names = ["answers", "targets", *model.evaluation_report([1.0] * len(model.figures))]
        names += [name for figures in by_metric for name in figures]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(
                f"metric: the evaluation would have two figures called '{repeated}'. Rename or remove one."
            )
        return _joined(by_metric)


def _joined(by_metric: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {name: float(value) for figures in by_metric for name, value in figures.items()}


def evaluate_answers(evaluation: AnswerEvaluation) -> None:
    """Do a whole run whose metrics all score answers."""
    job = evaluation.job
    callbacks = EvalCallbacks(job.recipe)
    make_output_dir(job.recipe)
    decoder = load_decoder(job)
    hosts, run = decoder.hosts, EvalRun(job, decoder.hosts.rank, 0)
    callbacks.begin(run, hosts)
    figures = evaluation.run_with(decoder, run.answers_file)
    save_figures(run, figures, on_ascend=decoder.predictor.kernels.chip is not None)
    callbacks.end(run, figures, hosts)
