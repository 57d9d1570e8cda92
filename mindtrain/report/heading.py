"""What the top of the page says of a run: which model it trained, and how it ended."""

from dataclasses import dataclass

from mindtrain.checkpoint.description import Description
from mindtrain.report.charts import short
from mindtrain.report.runs import Run

_STATES = {
    "finished": "Finished",
    "stopped_early": "Stopped early",
    "stopped": "Stopped",
    "failed": "Failed",
    "running": "Still running, or killed",
}


@dataclass(frozen=True)
class Heading:
    model: str
    facts: list[str]
    state: str = ""
    """As in `outcome.json`. It is empty if the folder has no such file."""
    verdict: str = ""
    account: str = ""


def heading(run: Run) -> Heading:
    model = run.model or _from_recipe(run.recipe)
    facts = [
        model.family and f"{model.family} family",
        model.task and f"task {model.task}",
        f"LoRA of rank {model.lora_rank}" if model.lora_rank else "no LoRA" * bool(run.model),
    ]
    named = model.name or ("A new model, from random weights" if run.model else ""), list(filter(None, facts))
    if (outcome := run.outcome) is None:
        return Heading(*named, account="The folder does not say how the run ended." * bool(run.series))
    # A run that is going on writes its metrics more often than its outcome.
    step = run.last_step if outcome.state == "running" else outcome.step
    verdict = "Killed" if outcome.state == "running" and not run.is_latest else _STATES[outcome.state]
    account = [f"at step {step:,} of {outcome.total_steps:,}.", outcome.reason]
    if best := outcome.best:
        account.append(f"The best {best.figure}, {short(best.value)}, was at step {best.step:,}.")
    return Heading(*named, outcome.state, verdict, " ".join(filter(None, account)))


def _from_recipe(recipe: dict[str, str]) -> Description:
    """Say as much as the recipe does, for a folder from release 0.1.0, which has no description."""
    return Description(
        name=recipe.get("pretrained_model_dir") or recipe.get("load_checkpoint", ""),
        family=recipe.get("model.model_config.type", "").removesuffix("Config"),
    )
