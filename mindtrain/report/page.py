"""Rendering one or more runs as an HTML page. The page loads no other file, and every text in it is escaped."""

import datetime
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
import numpy as np

from mindtrain.report import charts
from mindtrain.report.charts import Chart, chart, short
from mindtrain.report.heading import heading
from mindtrain.report.runs import Run
from mindtrain.report.series import Points
from mindtrain.training.operator_times import TOP

_OF_PREFERENCES = {
    "accuracy": "Accuracy",
    "margin": "Reward margin",
    "chosen_reward": "Chosen answer's reward",
    "rejected_reward": "Rejected answer's reward",
    "chosen_log_prob": "Chosen answer's log-probability",
    "rejected_log_prob": "Rejected answer's log-probability",
    "likelihood_accuracy": "Pairs whose chosen answer is likelier",
}
# These are the titles of each section's metrics. Any other metric is drawn under its own name.
_SECTIONS = {
    "Training": {"loss": "Loss", "lr": "Learning rate", "grad_norm": "Gradient norm"},
    "Throughput": {
        "tokens_per_second": "Tokens a second",
        "mfu": "Model FLOP utilisation",
        "step_seconds": "Seconds a step",
    },
    "Evaluation": {"eval_loss": "Evaluation loss", "eval_perplexity": "Evaluation perplexity"},
    "Preferences": {
        **_OF_PREFERENCES,
        **{f"eval_{name}": f"{title}, in evaluation" for name, title in _OF_PREFERENCES.items()},
    },
    "Experts": {
        "expert_load_max": "Busiest expert, in fair shares",
        "expert_load_min": "Idlest expert, in fair shares",
        "load_balancing_loss": "Balance loss a layer",
    },
    "Other figures": {},
}
_NOT_DRAWN = ("epoch", "overflow", "targets", "eval_targets", "eval_answers", "tflops_per_device")
_DRAWN_IF_VARYING = ("tokens", "loss_scale")


def _sections(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    sections = {section: dict(titles) for section, titles in _SECTIONS.items()}
    if not any("margin" in run.series for run in runs):
        sections["Preferences"] = {}  # Other tasks have an accuracy too.
    for name in dict.fromkeys(name for run in runs for name in run.series):
        is_dull = name in _DRAWN_IF_VARYING and np.ptp(np.concatenate([run.points(name).values for run in runs])) == 0
        repeats_loss = all(run.points(name).equals(run.points("loss")) for run in runs)
        if not (name in _NOT_DRAWN or is_dull or repeats_loss or any(name in titles for titles in sections.values())):
            sections["Evaluation" if name.startswith("eval_") else "Other figures"][name] = name

    def drawn(name: str, title: str) -> Chart | None:
        by_run = {index: run.points(name) for index, run in enumerate(runs)}
        for index, (steps, values) in by_run.items():
            if name in _SECTIONS["Throughput"] and len(steps) > 2:
                # The first step may include compiling, and would flatten the rest.
                by_run[index] = Points(steps[1:], values[1:])
        evaluated = {index: run.points("eval_loss") for index, run in enumerate(runs) if name == "loss"}
        return chart(title, by_run, name == "mfu", evaluated)

    return {section: list(filter(None, map(drawn, titles, titles.values()))) for section, titles in sections.items()}


def _summary(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return the columns that any run has a value for."""

    def column(name: str, reduce: Callable[[np.ndarray], float], show: Callable[[float], str] = short) -> list[str]:
        series = (run.points(name).values for run in runs)
        return [show(float(reduce(values))) if len(values) else "" for values in series]

    def last(values: np.ndarray) -> float:
        return values[-1]

    def total(values: np.ndarray) -> float:
        return values[np.isfinite(values)].sum()

    def size(name: str) -> list[str]:
        return [short(run.sizes[name]) if name in run.sizes else "" for run in runs]

    columns = {
        "Parameters": size("parameters"),
        "Trained": size("trainable_parameters"),
        "FLOPs a token": size("flops_per_token"),
        "State on rank 0, MiB": size("state_mib"),
        "Steps": [f"{run.last_step:,}" if run.series else "" for run in runs],
        "Last loss": column("loss", last),
        "Last evaluation loss": column("eval_loss", last),
        "Last evaluation accuracy": column("eval_accuracy", last, lambda share: short(share, as_share=True)),
        "Tokens": column("tokens", total),
        "Median tokens/s": column("tokens_per_second", np.median),
        "Median MFU": column("mfu", np.median, lambda share: short(share, as_share=True)),
        "Time in steps": column("step_seconds", total, lambda s: str(datetime.timedelta(seconds=round(min(s, 1e9))))),
        "Skipped steps": column("overflow", total),
    }
    return {title: cells for title, cells in columns.items() if any(cells)}


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.recipe if key != "output_dir")
    varying = (key for key in keys if len({run.recipe.get(key) for run in runs if run.recipe}) > 1)
    return {key: [run.recipe.get(key, "") for run in runs] for key in varying}


def _load_colour(load: float) -> str:
    """Colour an expert's load: white at the average, full blue at none, and full red from three times the average."""
    strength, full = (min((load - 1) / 2, 1), (190, 45, 35)) if load > 1 else (1 - load, (35, 100, 180))
    return "#" + "".join(f"{round(245 + (channel - 245) * strength):02x}" for channel in full)


def render(runs: Sequence[Run], version: str) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"short": short, "load_colour": _load_colour}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(
        runs=runs,
        headings=list(map(heading, runs)),
        summary=_summary(runs),
        sections=_sections(runs),
        differences=_differences(runs),
        frame=charts,
        top=TOP,
        version=version,
    )
