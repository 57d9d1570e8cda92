"""`mindtrain plan`: rank the layouts that fit a cluster, and write the best as a recipe."""

import argparse
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mindtrain.cli.common import Report, add_report_arguments, describe_subject, run_report
from mindtrain.config.recipe import dump_recipe, with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError

if TYPE_CHECKING:
    from mindtrain.planning.plan import Plan

_MOST_REHEARSED = 3


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_report_arguments(parser)
    parser.add_argument("--top", type=int, default=5, help="how many layouts to show (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="confirm the best with the compiler")
    return run_report(parser, words, {"fits": None, "plans": [], "recipe": None}, _fill, _describe)


def _fill(recipe: Recipe, options: argparse.Namespace, report: Report) -> None:
    from mindtrain.parallel.cards import CardMemory
    from mindtrain.parallel.layout import PARTITION_RULE, Layout, as_written, can_partition
    from mindtrain.planning.remedies import fits_with_lora
    from mindtrain.planning.search import MOST_DEVICES, Search, without_layout
    from mindtrain.planning.subject import Subject
    from mindtrain.rehearsal.rehearse import for_ascend
    from mindtrain.training.job import prepare_job
    from mindtrain.training.run_folder import make_output_dir

    if not recipe.trains:
        raise InputError("run_mode: plan lays out training, so it needs train or finetune.")
    recipe = for_ascend(recipe)
    written = as_written(recipe, options.devices)
    devices = options.devices or written.ranks
    job = prepare_job(with_overrides(recipe, without_layout(recipe)), 1, options.chip, reads_inputs=False)
    job.problems.raise_any()
    search, subject = Search(job, written.global_batch, options.chip), Subject.of(job)
    plans = list(itertools.islice(search.ranked(devices), max(options.top, _MOST_REHEARSED * options.rehearse, 1)))
    # With no plan, the card is that of plain data parallelism, which has the fewest groups and so the most room.
    card = plans[0].card if plans else CardMemory.of(recipe, options.chip, Layout(devices, 1, 1, dp=devices))
    report |= subject.as_report() | card.as_report()
    report |= {"devices": devices, "global_batch_size": written.global_batch, "fits": bool(plans)}
    if not plans:
        report["smallest_devices"] = smallest = search.smallest_cluster()
        advice = (
            f"The smallest cluster that fits has {smallest}."
            if smallest
            else f"Nor does any of up to {MOST_DEVICES:,}."
        )
        if fits_with_lora(search, devices):
            advice += f" With --pet_config.pet_type lora, it would fit on {devices}."
        rules = "Data shards must divide the global batch, and each needs a row for every pipeline stage."
        raise MindtrainError(
            f"No layout of {devices} {card.chip} device(s) fits {subject} at a global batch of {written.global_batch}. "
            f"{advice} {rules}" + ("" if can_partition(devices) else f" {PARTITION_RULE}")
        )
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
