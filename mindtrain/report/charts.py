"""The geometry of a line chart. The page's template draws it."""

import math
from dataclasses import dataclass

import numpy as np

from mindtrain.report.series import Points

WIDTH, HEIGHT = 420, 220
LEFT, RIGHT, TOP, BOTTOM = 54, 406, 10, 194
_MAX_POINTS = 400
_FEW_POINTS = 25


@dataclass(frozen=True)
class Line:
    run: int
    path: str
    band: str
    """Where each point stands for several steps, this polygon spans their minimum and maximum."""
    dots: list[tuple[float, float]]
    readings: list[tuple[float, str]]
    """Each point's x, and what to show when the pointer is there."""
    is_evaluation: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def short(value: float, as_share: bool = False) -> str:
    if not math.isfinite(value):
        return "not finite"
    if as_share:
        return f"{100 * value:.3g}%"
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e3 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Return about five round numbers, of which the first and the last enclose the range."""
    if high - low <= 1e-6 * abs(high):
        margin = max(abs(high) / 10, least_gap) or 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 6 >= high - low), least_gap)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _condensed(points: Points) -> np.ndarray:
    """Reduce the points to rows of step, mean, minimum and maximum. The last two keep a long run's spikes visible."""
    count, rows = min(len(points.steps), _MAX_POINTS), []
    for steps, group in zip(np.array_split(points.steps, count), np.array_split(points.values, count)):
        values = group[np.isfinite(group)]
        rows.append((steps[-1], *((values.mean(), values.min(), values.max()) if len(values) else [math.nan] * 3)))
    return np.array(rows)


def chart(
    title: str, by_run: dict[int, Points], as_share: bool = False, evaluated: dict[int, Points] | None = None
) -> Chart | None:
    """`evaluated` is the same figure in the runs' evaluations. Return None if there is nothing to draw."""
    kinds = {False: by_run, True: evaluated or {}}
    series = {(run, kind): points for kind, of_runs in kinds.items() for run, points in of_runs.items()}
    tables = {key: _condensed(points) for key, points in series.items() if len(points.steps)}
    everything = np.vstack([np.empty((0, 4)), *tables.values()])
    if not np.isfinite(everything[:, 1]).any():
        return None
    first, last = min(0, everything[:, 0].min()), max(1, everything[:, 0].max())
    steps = [step for step in _ticks(first, last, least_gap=1) if first <= step <= last]
    levels = _ticks(np.nanmin(everything[:, 2]), np.nanmax(everything[:, 3]))

    def x(step: float) -> float:
        return round(float(LEFT + (RIGHT - LEFT) * (step - first) / (last - first)), 1)

    def y(value: float) -> float:
        return round(float(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0])), 1)

    lines = []
    for (run, is_evaluation), table in tables.items():
        label = "evaluation: " * is_evaluation
        is_finite = np.isfinite(table[:, 1])
        finite, follows = table[is_finite], np.append(False, is_finite[:-1])[is_finite]
        path = "".join(f"{'L' if joins else 'M'}{x(row[0])} {y(row[1])}" for row, joins in zip(finite, follows))
        outline = (
            [*finite[:, (0, 2)], *finite[::-1, (0, 3)]] if len(series[run, is_evaluation].steps) > len(table) else []
        )
        is_alone = ~follows & ~np.append(follows[1:], False)[: len(follows)]
        lines.append(
            Line(
                run,
                path,
                band=" ".join(f"{x(step)},{y(value)}" for step, value in outline),
                dots=[(x(row[0]), y(row[1])) for row in (finite if len(table) <= _FEW_POINTS else finite[is_alone])],
                readings=[(x(row[0]), f"{label}{short(row[1], as_share)} at step {row[0]:,.0f}") for row in table],
                is_evaluation=is_evaluation,
            )
        )
    return Chart(title, lines, [(x(s), short(s)) for s in steps], [(y(v), short(v, as_share)) for v in levels])
