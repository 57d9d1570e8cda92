"""A recipe's `metric`: building it, and refusing a job that could not compute it.

An evaluation whose metrics all score generated answers needs no loss, so its job is a prediction, on any layout. Any
other job with such a metric, or with samples, builds a second model to generate with, and copies its weights into that.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mindtrain import registry
from mindtrain.config.sections import Recipe
from mindtrain.errors import Problems
from mindtrain.metrics import AnswerMetric, Metric
from mindtrain.training.datasets import build_datasets

if TYPE_CHECKING:
    from mindtrain.training.job import Job


def build_metrics(recipe: Recipe) -> tuple[tuple[Metric, ...], list[str]]:
    """Return the metrics that the run computes, and any problems. If it does not evaluate, only keys are checked."""
    if isinstance(recipe.metric, list):
        sections = {f"metric.{index}": section for index, section in enumerate(recipe.metric)}
    else:
        sections = {"metric": recipe.metric} if recipe.metric else {}
    metrics, problems = [], Problems()
    for key, section in sections.items():
        with problems.collect():
            registry.options("metric", section, key)
            if not issubclass(registry.lookup("metric", section.type, key), Metric):
                problems.add(f"{key}.type: {section.type} should derive from mindtrain.metrics.AnswerMetric.")
            elif recipe.evaluates:
                metrics.append(registry.build("metric", section, key))
    return tuple(metrics), problems.found


def answer_metrics(metrics: Sequence[Metric]) -> list[AnswerMetric]:
    return [metric for metric in metrics if isinstance(metric, AnswerMetric)]


def takes_samples(job: "Job") -> bool:
    """A prediction that has metrics is an evaluation."""
    return job.recipe.eval_samples.are_asked_for and (job.recipe.evaluates or bool(job.metrics))


def in_mode(recipe: Recipe, run_mode: str) -> Recipe:
    return recipe.model_copy(update={"run_mode": run_mode})


def recipe_to_run(recipe: Recipe, metrics: Sequence[Metric]) -> Recipe:
    only_answers = recipe.run_mode == "eval" and 0 < len(answer_metrics(metrics)) == len(metrics)
    return in_mode(recipe, "predict") if only_answers else recipe


def metric_problems(job: "Job") -> Iterator[str]:
    """Call this once the job has its meta model."""
    recipe, model = job.recipe, job.meta_model
    for metric in job.metrics:
        name, task = f"metric: {type(metric).__name__}", registry.name_of("task", type(job.task))
        if not isinstance(metric, AnswerMetric):
            if metric.figure not in model.evaluation_report([1.0] * len(model.figures)):
                yield (
                    f"{name} is the {metric.figure} that the task {metric.task} reports, and this job's task, {task}, "
                    f"has none. Remove the metric, or set task.type to {metric.task}."
                )
        elif job.task.scores_texts:
            yield f"{name} scores generated answers, but the task {task} generates none. Remove the metric."
        elif not recipe.predicts and (reason := _why_no_second_model(job)):
            way_out = (
                "Train with --metric None, and then score a checkpoint with --run_mode eval --load_checkpoint FOLDER."
                if recipe.trains
                else "Evaluate twice: once with the metrics of answers, and once with the others."
            )
            yield f"{name} generates answers, which cannot be done beside computing a loss {reason}. {way_out}"
    yield from _sample_problems(job)
    if recipe.predicts and job.metrics:
        yield from build_datasets(in_mode(recipe, "eval"), job.choice, job.task, None, None)[1]


def _sample_problems(job: "Job") -> Iterator[str]:
    recipe = job.recipe
    if not takes_samples(job):
        if recipe.eval_samples.are_asked_for and recipe.trains and recipe.do_eval is None:
            yield (
                "eval_samples: they are generated at each evaluation, and this run has no data to evaluate on. "
                "Give an eval_dataset, or a train_dataset.validation_split."
            )
    elif job.task.scores_texts:
        task = registry.name_of("task", type(job.task))
        yield f"eval_samples: the task {task} generates no text. Remove the section."
    elif not recipe.predicts and (reason := _why_no_second_model(job)):
        yield (
            f"eval_samples: they cannot be generated beside computing a loss {reason}. "
            "Run with --eval_samples None, and then try a checkpoint with `mindtrain chat`."
        )


def _why_no_second_model(job: "Job") -> str | None:
    context = job.recipe.context
    # GE, which O2 selects, knows a weight by its name, so the two models' would be taken for each other.
    return "at jit_level O2" if context.device_target == "Ascend" and context.jit_config.jit_level == "O2" else None
