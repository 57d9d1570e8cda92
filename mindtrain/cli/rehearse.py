"""`mindtrain rehearse`: compile the job for Ascend, and report the compiler's plan."""

import argparse
import logging
from collections.abc import Iterator

from mindtrain.cli.common import Report, add_report_arguments, describe_subject, run_report
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError

logger = logging.getLogger(__name__)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_report_arguments(parser)
    parser.add_argument("--stages", type=int, nargs="+", metavar="N", help="only these pipeline stages, counted from 0")
    return run_report(parser, words, {"fits": None, "ranks": [], "estimated_step": None}, _fill, _describe)


def _fill(recipe: Recipe, options: argparse.Namespace, report: Report) -> None:
    from mindtrain.parallel.cards import CardMemory
    from mindtrain.parallel.layout import launched_ranks
    from mindtrain.planning.memory import estimate_memory
    from mindtrain.planning.replanning import replanned
    from mindtrain.planning.subject import Subject
    from mindtrain.rehearsal.rehearse import for_ascend, rehearse_and_estimate
    from mindtrain.training.job import prepare_job

    devices = options.devices or launched_ranks()
    job = prepare_job(replanned(for_ascend(recipe), devices, options.chip), devices, options.chip, fetch=False)
    job.problems.raise_any()
    if absent_stages := set(options.stages or ()) - set(range(job.layout.pp)):
        raise InputError(f"--stages: there is no stage {min(absent_stages)}; the job's are 0 to {job.layout.pp - 1}.")
    for absent in job.missing_weights + job.unfetched_weights:
        logger.warning(f"{absent} A rehearsal needs no weights.")
    for absent in job.missing_data:
        logger.warning(f"{absent} Using the shapes that the recipe implies: rows of {job.rows.seq_length} tokens.")
    if recipe.predicts:
        logger.warning(f"Compiling for the longest texts that the recipe allows: {job.rows.seq_length} tokens.")
    if skipped := sorted(set(range(job.layout.pp)) - set(options.stages or range(job.layout.pp))):
        names = ", ".join(map(str, skipped))
        logger.warning(f"Sends to and Receives from stage(s) {names} were not paired, as --stages leaves them out.")
    subject, card = Subject.of(job), CardMemory.of(recipe, options.chip, job.layout)
    report |= subject.as_report() | card.as_report() | {"layout": str(job.layout)}
    report["assumes_even_experts"] = job.layout.ep > 1
    report |= rehearse_and_estimate(job, options.chip, options.stages)
    ranks = report["ranks"]
    if any(rank["peak_memory_mib"] is None for rank in ranks):
        raise MindtrainError("The job compiled, but MindSpore printed no memory plan. See the logs beside the graphs.")
    estimated = {stage.stage: stage.total_mib for stage in estimate_memory(job) if stage.stage in skipped}
    peaks = {f"rank {rank['rank']} of {subject} has a planned": rank["peak_memory_mib"] for rank in ranks}
    peaks |= {f"stage {stage} of {subject} has an estimated": peak for stage, peak in estimated.items()}
    worst = max(peaks, key=peaks.__getitem__)
    report |= {"estimated_stages": estimated, "fits": peaks[worst] <= card.cap_mib}
    if not report["fits"]:
        raise MindtrainError(
            f"The job does not fit: {worst} peak of {peaks[worst]:,} MiB, "
            f"and it can have {card.cap_mib:,.0f} of an {card.chip}: {card.reason}."
        )


def _describe(report: Report) -> Iterator[str]:
    yield from describe_subject(report)
    if not report["ranks"]:
        return
    yield f"Compiled for {report['chip']}, with no NPU; nothing was computed. Layout: {report['layout']}"
    for rank in report["ranks"]:
        fused = [f"{name} x{calls}" for name, calls in rank["fused_kernels"].items()]
        traffic = [
            f"{name} x{each['calls']} ({each['output_mib']:,.1f} MiB)" for name, each in rank["collectives"].items()
        ]
        reads = rank["host_reads"]
        on_host = [f"{name} x{reads[name]}" if name in reads else name for name in rank["host_operators"]]
        yield f"Stage {rank['stage']} (rank {rank['rank']})"
        yield f"  planned peak   {rank['peak_memory_mib'] or 0:,} MiB of {report['memory_cap_mib']:,.0f}"
        yield f"  operators      {rank['operators']:,} a step"
        if decode := rank.get("decode"):
            yield f"  decode         {decode['operators']:,} operators a token; the other lines count a call of prefill"
        lists = {
            "fused kernels": fused,
            "collectives": traffic,
            "slow path": rank["slow_operators"],
            "on AICPU": rank["aicpu_operators"],
            "on the host": on_host,
        }
        yield from (f"  {label:<14} {', '.join(items) or 'none'}" for label, items in lists.items())
        if rank["host_waits"] is not None:
            yield f"  host waits     {rank['host_waits']:,} a step"
        if any((copied := rank["offloaded_mib"] or {}).values()):
            yield f"  offloaded      {copied['to_host']:,.0f} MiB a step to the host, and {copied['to_card']:,.0f} back"
        if paired := ", ".join(f"{count} in {graph}" for graph, count in rank["paired_transfers"].items()):
            yield f"  paired         Sends and Receives: {paired}"
        yield f"  graph          {rank['graph']}"
    for stage, peak in report.get("estimated_stages", {}).items():
        yield f"Stage {stage} was not compiled: an estimated {peak:,} MiB of {report['memory_cap_mib']:,.0f}"
    if report["estimated_step"]:
        yield from _describe_estimate(report["estimated_step"])
    if report["fits"]:
        condition = " while every rank's experts are evenly loaded" * report["assumes_even_experts"]
        yield f"It fits{condition}. The planned peak leaves out operator workspace."


def _describe_estimate(estimate: Report) -> Iterator[str]:
    if estimate["step_seconds"] is None:
        yield "Estimated times of the compiled stages, as if the others never kept them waiting"
    else:
        yield (
            f"Estimated step: {1e3 * estimate['step_seconds']:,.1f} ms, {estimate['utilisation']:.1%} utilisation, "
            f"{estimate['tokens_per_second_per_card']:,.0f} tokens/s a card"
        )
    for stage in estimate["stages"]:
        for label, times in (
            (f"stage {stage['stage']}, ms", stage["seconds"]),
            ("  busiest", stage["busiest_operators"]),
        ):
            shown = [f"{name.replace('_', ' ')} {1e3 * seconds:,.1f}" for name, seconds in times.items()]
            yield f"  {label:<14} {', '.join(shown[:6])}"
    rates = estimate["assumed_rates"]
    yield (
        f"  assumed        {rates['peak_flops'] / 1e12:g} TFLOP/s, with matmuls at {rates['matmul_efficiency']:.0%} "
        f"and attention at {rates['attention_efficiency']:.0%}; memory {rates['memory'] / 1e12:g} TB/s; "
        f"{rates['launch_seconds'] * 1e6:g} us a launch; {rates['link'] / 1e9:g} GB/s to each card of a server, "
        f"and {rates['network'] / 1e9:g} GB/s out of it; {rates['host_link'] / 1e9:g} GB/s to the host"
    )
    yield f"  trace          {estimate['trace']}"
