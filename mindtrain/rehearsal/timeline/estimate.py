"""From the dry runs' records to a step's estimated time, utilisation and breakdown."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mindtrain.rehearsal.cost import MIB
from mindtrain.rehearsal.timeline.breakdown import break_down, busiest_operators
from mindtrain.rehearsal.timeline.order import TO_CARD, TO_HOST, read_launches
from mindtrain.rehearsal.timeline.simulation import simulate
from mindtrain.rehearsal.timeline.tasks import Task, count_host_waits, tasks_of
from mindtrain.rehearsal.timeline.trace import write_trace
from mindtrain.tasks.counting import training_flops
from mindtrain.training.card_rates import CardRates, rates_of
from mindtrain.training.job import Job


def simulate_records(
    records: Mapping[int, Path], rates: CardRates, row_tokens: int, trace: Path, evaluates: bool = False
) -> tuple[float, dict[int, dict[str, Any]]]:
    """Simulate the ranks whose dry runs left these folders. Return the step's seconds, and each rank's figures."""
    tasks = {
        rank: list(tasks_of(read_launches(folder, evaluates), rank, rates, row_tokens))
        for rank, folder in records.items()
    }
    ranks = simulate(tasks, rates.launch_seconds)
    write_trace(trace, ranks)
    seconds = max(span.end for spans in ranks.values() for span in spans)
    return seconds, {
        rank: {
            "seconds": break_down(spans, seconds),
            "busiest_operators": busiest_operators(spans),
            "host_waits": count_host_waits(tasks[rank]),
            "offloaded_mib": _offloaded_mib(tasks[rank], rates),
        }
        for rank, spans in ranks.items()
    }


def _offloaded_mib(tasks: Sequence[Task], rates: CardRates) -> dict[str, float]:
    """Return how much a step copies each way."""
    return {
        way: round(sum(task.seconds for task in tasks if task.name == name) * rates.host_link / MIB, 2)
        for way, name in (("to_host", TO_HOST), ("to_card", TO_CARD))
    }


def estimate_step(job: Job, chip: str, records: Mapping[int, Path], trace: Path) -> dict[str, Any]:
    """Return the report's `estimated_step`. Utilisation and tokens are those of a step whose rows are all full."""
    layout, rates, row_tokens = job.layout, rates_of(chip), job.rows.seq_length
    seconds, ranks = simulate_records(records, rates, row_tokens, trace, job.recipe.evaluates)
    flops, rows = training_flops(job.meta_model), layout.global_batch * job.rows.sequences
    rows_a_card_second = rows / layout.ranks / seconds
    whole = {
        "step_seconds": seconds,
        "utilisation": rows_a_card_second * (row_tokens * flops.per_token + flops.per_row) / rates.peak_flops,
        "tokens_per_second_per_card": rows_a_card_second * row_tokens,
    }
    return {
        # Without every stage there is no knowing how long the others keep these waiting.
        **(whole if len(records) == layout.pp else dict.fromkeys(whole)),
        "stages": [{"stage": layout.stage_of(rank), **figures} for rank, figures in ranks.items()],
        "assumed_rates": asdict(rates),
        "trace": str(trace),
    }
