"""`mindtrain plan`: rank the layouts that fit a cluster, for a recipe or a model, and write the best as a recipe."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mindtrain.cli.arguments import positive, refuse_stray_word
from mindtrain.cli.common import Report, add_report_arguments, describe_subject, run_report
from mindtrain.config.files import shipped_recipes
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.recipe import dump_recipe, with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError
from mindtrain.rows import RowShape

if TYPE_CHECKING:
    from mindtrain.planning.plan import Plan

_MOST_REHEARSED = 3


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.usage = "%(prog)s (MODEL | --config RECIPE) [--seq_length N] [--devices N] [options]"
    parser.description = f"{parser.description}. MODEL is a folder or a hub name, which is given a default recipe"
    add_report_arguments(parser, needs_config=False)
    parser.add_argument("--global_batch_size", type=positive, help="the rows of a step (default: the recipe's)")
    parser.add_argument("--top", type=int, default=5, help="how many layouts to show (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="confirm the best with the compiler")
    blank: Report = {"fits": None, "plans": [], "recipe": None}
    return run_report(parser, words, blank, _fill, _describe, without_config=_recipe_for_model)


def _recipe_for_model(options: argparse.Namespace, rest: list[str], words: list[str]) -> Recipe:
    """MODEL is taken from the words that the parser left, since the parser would take an override's value for it."""
    model, *overrides = rest or [""]
    if not model or model.startswith("-"):
        raise InputError("Name a model first, as in `mindtrain plan Qwen/Qwen3-8B`, or a recipe with --config.")
    if model.endswith((".yaml", ".yml")) or (model in shipped_recipes() and not Path(model).is_dir()):
        raise InputError("MODEL is a model's folder or hub name. Give a recipe with --config.")
    refuse_stray_word(overrides, words)

    from mindtrain.parallel.layout import CARDS_A_SERVER
    from mindtrain.planning.default_recipe import default_recipe

    options.devices = options.devices or CARDS_A_SERVER
    return default_recipe(model, options.devices, parse_overrides(overrides))


def _fill(recipe: Recipe, options: argparse.Namespace, report: Report) -> None:
    from mindtrain.parallel.cards import CardMemory
    from mindtrain.parallel.layout import Layout, as_written
    from mindtrain.planning.default_recipe import default_global_batch, with_default_length
    from mindtrain.planning.layouts import Layouts, NothingFits
    from mindtrain.rehearsal.rehearse import for_ascend
    from mindtrain.training.job_limits import require_batch_within_limits
    from mindtrain.training.run_folder import make_output_dir

    if not recipe.trains:
        raise InputError("run_mode: plan lays out training, so it needs train or finetune.")
    is_default = options.config is None
    recipe = for_ascend(with_default_length(recipe) if is_default else recipe)
    written = as_written(recipe, options.devices)
    devices, batch = options.devices or written.ranks, options.global_batch_size or written.global_batch
    # A batch that nobody chose grows with the cluster, so the smallest that fits is one that this command would accept.
    grows = is_default and not options.global_batch_size and batch == default_global_batch(devices)
    layouts = Layouts(recipe, options.chip, None if grows else batch)
    require_batch_within_limits(RowShape(layouts.seq_length), Layout(batch, 1, 1))
    report |= layouts.subject.as_report() | {"devices": devices, "global_batch_size": batch}
    report["seq_length"] = layouts.seq_length
    try:
        plans = layouts.best(devices, max(options.top, _MOST_REHEARSED * options.rehearse, 1))
    except NothingFits as error:
        # The card is that of plain data parallelism, which has the fewest groups and so the most room.
        report |= CardMemory.of(recipe, options.chip, Layout(devices, 1, 1, dp=devices)).as_report()
        report |= {"fits": False, "smallest_devices": error.smallest_devices}
        raise
    report |= plans[0].card.as_report() | {"fits": True}
    report["plans"] = [_as_report(plan) for plan in plans]
    report["chosen"] = _confirmed(recipe, plans, options.chip, report) if options.rehearse else 0
    report |= plans[report["chosen"]].card.as_report()
    path = make_output_dir(recipe) / f"planned_for_{devices}.yaml"
    path.write_text(dump_recipe(with_overrides(recipe, plans[report["chosen"]].overrides())), encoding="utf-8")
    report["recipe"] = str(path)


def _as_report(plan: "Plan") -> Report:
    layout = plan.layout
    sharded = {
        "optimiser": layout.sharded_optimizer,
        "gradient sums": plan.shards_sums,
        "frozen weights": layout.shards_frozen,
    }
    return {
        "layout": str(layout),
        "estimated_peak_mib": plan.peak_mib,
        "estimated_host_mib": max(stage.memory.host_mib for stage in plan.stages),
        "memory_cap_mib": plan.card.cap_mib,
        "estimated_step_seconds": round(plan.seconds, 4),
        "sharded": [name for name, is_sharded in sharded.items() if is_sharded],
        "layers": [stage.layers for stage in plan.stages],
        "recomputed": [stage.recomputed for stage in plan.stages],
        "selectively_recomputed": [stage.selective for stage in plan.stages],
        "overrides": plan.overrides(),
    }


def _confirmed(recipe: Recipe, plans: "list[Plan]", chip: str, report: Report) -> int:
    """Return the number of the best plan that fits once compiled, going by its first, last and fullest stages."""
    from mindtrain.rehearsal.rehearse import rehearse
    from mindtrain.training.job import prepare_job

    for number, plan in enumerate(plans[:_MOST_REHEARSED]):
        job = prepare_job(with_overrides(recipe, plan.overrides()), plan.layout.ranks, chip, reads_inputs=False)
        job.problems.raise_any()
        fullest = max(plan.stages, key=lambda stage: stage.memory.total_mib).memory.stage
        peaks = [rank["peak_memory_mib"] for rank in rehearse(job, chip, [0, fullest, plan.layout.pp - 1])]
        if None in peaks:
            raise MindtrainError("The job compiled, but MindSpore printed no memory plan.")
        report["plans"][number]["peak_memory_mib"] = max(peaks)
        if max(peaks) <= plan.card.cap_mib:
            return number
    report["fits"] = False
    raise MindtrainError("The best layouts fit by the estimate, but not by the compiler's plan. Try more devices.")


def _runs(counts: list[int]) -> str:
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ", ".join(f"{count} ({length} stages)" if length > 1 else str(count) for count, length in runs)


def _describe(report: Report) -> Iterator[str]:
    yield from describe_subject(report)
    if "seq_length" in report:
        yield f"Step: {report['global_batch_size']:,} rows of {report['seq_length']:,} tokens"
    if report["plans"]:
        yield f"Layouts of {report['devices']} device(s), by estimated step time. No card has checked these times."
    for number, plan in enumerate(report["plans"], 1):
        compiled = f"; the compiler plans {plan['peak_memory_mib']:,} MiB" if "peak_memory_mib" in plan else ""
        yield f"{number}. {plan['layout']}"
        sharded = ", ".join(plan["sharded"]) or "nothing"
        layers, recomputed = _runs(plan["layers"]), _runs(plan["recomputed"])
        if any(plan["selectively_recomputed"]):
            recomputed += f"; selectively: {_runs(plan['selectively_recomputed'])}"
        yield f"   layers: {layers}; recomputed: {recomputed}; sharded: {sharded}"
        yield (
            f"   estimated {plan['estimated_step_seconds']:.3g} s a step, and {plan['estimated_peak_mib']:,} MiB "
            f"of {plan['memory_cap_mib']:,.0f}{compiled}"
        )
        if plan["estimated_host_mib"]:
            yield f"   offloaded: an estimated {plan['estimated_host_mib']:,} MiB on the host for each card"
    if report["recipe"]:
        yield f"Wrote layout {report['chosen'] + 1} to {report['recipe']}"
