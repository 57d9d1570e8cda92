"""Writing a simulated step in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindtrain.rehearsal.timeline.simulation import Span
from mindtrain.rehearsal.timeline.tasks import Kind

_HOST_TRACK = 1000


def write_trace(path: Path, ranks: Mapping[int, Sequence[Span]]) -> None:
    """Each rank is a process, with a track for each of its streams and one for its host's waits."""
    events = (event for rank, spans in ranks.items() for event in _events(rank, spans))
    with path.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[\n')
        for index, event in enumerate(events):
            file.write(",\n" * (index > 0) + json.dumps(event, separators=(",", ":")))
        file.write("\n]}\n")


def _events(rank: int, spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    process = rank + 1  # Perfetto keeps the number 0 for the idle process, and so for threads too
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"Rank {rank} (an estimate)"}}
    named = set()
    for task, _, ready, start, end in spans:
        is_host = task.kind is Kind.HOST_WAIT
        track = {"pid": process, "tid": _HOST_TRACK if is_host else task.stream + 1}
        if track["tid"] not in named:
            named.add(track["tid"])
            name = "Host" if is_host else f"Stream {task.stream}"
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
        if task.kind is Kind.COMMUNICATION and start > ready:
            yield {"ph": "X", "name": f"Waiting to {task.name}", "cat": "idle", **track, **_times(ready, start)}
        details = {"args": {"in": task.scope}} if task.scope else {}
        yield {"ph": "X", "name": task.name, "cat": task.kind.value, **track, **_times(start, end), **details}


def _times(start: float, end: float) -> dict[str, float]:
    """Both ends are rounded to nanoseconds first, because Perfetto drops slices that overlap on one track."""
    first, last = round(start * 1e9), round(end * 1e9)
    return {"ts": first / 1e3, "dur": (last - first) / 1e3}
