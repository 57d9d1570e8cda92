"""Answering the evaluation data's questions, and scoring the answers. Every rank ends with the same figures."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.manifest import write_atomically
from mindtrain.errors import InputError
from mindtrain.generation.decoding import Answer, Decoder
from mindtrain.generation.loading import load_decoder
from mindtrain.generation.predictor import Predictor
from mindtrain.generation.questions import Questions, final_answer
from mindtrain.generation.streaming import text_of
from mindtrain.heartbeat import phase
from mindtrain.parallel.host_group import HostGroup
from mindtrain.parallel.slices import as_index
from mindtrain.training.eval_callbacks import EvalCallbacks, EvalRun
from mindtrain.training.evaluation import save_figures
from mindtrain.training.recipe_metrics import answer_metrics
from mindtrain.training.run_folder import as_json, make_output_dir
from mindtrain.training.state import State, fill

logger = logging.getLogger(__name__)


class AnswerEvaluation:
    def __init__(self, questions: Questions) -> None:
        self.request, self.references = questions.request, questions.references
        self.job = self.request.job
        self.metrics = answer_metrics(self.job.metrics)
        # A metric that fails, or whose names are taken, should do so before any time is spent on generating.
        self._summarise([self._score(self.references[0], self.references[0])])

    def compile(self, hosts: HostGroup, chip: str | None) -> State:
        """Return the weights of the model that answers, which are still all zero."""
        predictor = Predictor(self.job, hosts.rank, self.job.kernels(chip))
        self.hosts, self.decoder, self.state = hosts, Decoder(predictor, hosts), predictor.compile()
        return self.state

    def copy_weights(self, state: State) -> None:
        """Take the weights of a model that this rank holds whole."""
        fill(self.state.weights, lambda name, region: state.weights[name].value()[as_index(region)].copy())

    def run(self, answers_file: Path) -> dict[str, float]:
        """Return the figures, and keep each question with its answer and scores in the file."""
        lines, scores = [], []
        for prompt, reference, answer in zip(self.request.prompts, self.references, self._answers()):
            text = text_of(answer, self.request.tokenizer)
            scores.append(self._score(final_answer(text), reference))
            line = {"reference": reference, "answer": text, "finish_reason": answer.finish_reason}
            lines.append(prompt.shown | line | {"scores": json.loads(as_json(_joined(scores[-1])))})
        with self.hosts.together():
            if self.hosts.rank == 0:
                answers_file.parent.mkdir(exist_ok=True)
                write_atomically(answers_file, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
        figures, cut = self._summarise(scores), sum(line["finish_reason"] == "length" for line in lines)
        described = ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
        logger.info(
            f"Evaluation: {described}, over {len(lines)} answers, of which {cut} reached the limit on their length. "
            f"They are in {answers_file}."
        )
        return {f"eval_{name}": value for name, value in (figures | {"answers": len(lines)}).items()}

    def _answers(self) -> Iterator[Answer]:
        request, size = self.request, self.decoder.batch
        for first in range(0, len(request.prompts), size):
            prompts = request.prompts[first : first + size]
            answers = [Answer(number, prompt.input_ids) for number, prompt in enumerate(prompts, first)]
            with phase(f"answering question {first + 1} of {len(request.prompts)}"):
                for _ in self.decoder.extend(answers, request.end_tokens, request.image_columns(prompts)):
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
    evaluation.decoder = decoder = load_decoder(job)
    evaluation.hosts = hosts = decoder.hosts
    run = EvalRun(job, hosts.rank, 0)
    callbacks.begin(run, hosts)
    figures = evaluation.run(run.answers_file)
    save_figures(run, figures, on_ascend=decoder.predictor.kernels.chip is not None)
    callbacks.end(run, figures, hosts)
