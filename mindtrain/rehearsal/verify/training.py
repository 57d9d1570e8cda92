"""Comparing two training steps of every rank with the portable model on one CPU device."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from mindspore import Tensor

from mindtrain.parallel.device import start_device
from mindtrain.parallel.slices import Placement, as_index
from mindtrain.rehearsal.card.host import Cards
from mindtrain.rehearsal.verify import Difference, error_ratio
from mindtrain.rehearsal.verify.adapters import AdapterUnderWay
from mindtrain.rehearsal.verify.rank_files import Groups
from mindtrain.rehearsal.verify.ranks import RankResults, run_ranks
from mindtrain.rehearsal.verify.reference import give_references, pass_difference
from mindtrain.tasks.reference import needs_reference
from mindtrain.training.engine import Engine
from mindtrain.training.feed import Feed
from mindtrain.training.job import TRAIN, Job, on_one_cpu
from mindtrain.training.optimizers.base import GRADIENT
from mindtrain.training.step import REPORT

# A fine-tuning rate moves a weight by less than float32 can resolve to the tolerance, and a warm-up starts at 0.
RATES = [1e-2, 2e-2]


@dataclass(frozen=True)
class _AfterStep:
    """What the ranks reported for a step, and held after it."""

    ranks: list[RankResults]
    step: int

    @property
    def reports(self) -> list[np.ndarray]:
        return [rank.values[f"report/{self.step}"][0] for rank in self.ranks]

    def slices(self, name: str) -> Iterator[tuple[Placement, np.ndarray]]:
        """Yield every copy, on every rank, of a tensor named as in checkpoints."""
        for rank in self.ranks:
            yield from ((rank.placements[name], copy) for copy in rank.values.get(f"{self.step}/{name}", ()))

    def whole(self, name: str) -> np.ndarray:
        first_copies = [(place, values) for place, values in self.slices(name) if place.is_first_copy]
        tensor = np.zeros(first_copies[0][0].shape, np.float32)
        for place, values in first_copies:
            tensor[as_index(place.region)] = values
        return tensor


class _Reference:
    """The same rows and weights through the portable kernels, on one device."""

    def __init__(self, job: Job) -> None:
        single = on_one_cpu(job)
        start_device(single.recipe, single.layout)
        kernels = replace(single.kernels(None, verifies=True), packs_weights=False)
        self.engine = Engine(single, 0, kernels, np.array(RATES))
        self.state = self.engine.compile(range(len(RATES)))
        self.state.load_weights(job.weights)

    def values(self) -> dict[str, np.ndarray]:
        return {name: held.value().copy() for name, held in self.state.tensors.items()}

    def apply(self, start: dict[str, np.ndarray], gradients: list[np.ndarray], step: int) -> None:
        """Go back to `start`, and update from there with other gradients.

        A weight that the optimiser does not train keeps what the step made of it, as `Layer.update_state` may have.
        """
        trained = {name: held for name, held in self.state.weights.items() if held.parameters[-1].requires_grad}
        for name, held in {**trained, **self.state.optimizer}.items():
            # In place: the compiled step keeps using the storage that it has already run with.
            held.value()[...] = start[name]
        self.engine.optimizer(tuple(map(Tensor, gradients)), Tensor(np.float32(RATES[step])), Tensor(np.int32(step)))


def _batches(job: Job, rank: int) -> Groups:
    batches: Groups = {}
    for key, dataset in job.datasets.items():
        feed = Feed(dataset, job.samplers[key], job.layout, rank, key == TRAIN, job.meta_model.inputs)
        batches |= {f"{key}/{step}": list(feed.columns(step)) for step in range(len(RATES) if key == TRAIN else 1)}
    return batches


def verify_training(job: Job, cards: Cards, folder: Path) -> list[Difference]:
    """Return the relative error of every quantity, in the order in which a fault would reach them."""
    job = replace(job, weights=AdapterUnderWay(job.weights, job.meta_model))
    reference = _Reference(job)
    passed = give_references(job, reference.engine, reference.state, len(RATES)) if needs_reference(job.task) else None
    ranks = run_ranks(job, cards, folder, [_batches(job, rank) for rank in range(job.layout.ranks)], RATES)
    differences = [] if passed is None else [pass_difference(job, passed, [rank.values["pass"][0] for rank in ranks])]
    differences += [
        Difference(step + 1, quantity, error)
        for step in range(len(RATES))
        for quantity, error in _step_errors(job, _AfterStep(ranks, step), reference).items()
    ]
    if job.recipe.evaluates:
        expected, actual = reference.engine.evaluate(0), np.sum([rank.values["evaluation"][0] for rank in ranks], 0)
        error = error_ratio(_norm(actual - expected), _norm(expected))
        differences.append(Difference(len(RATES), "the evaluation loss", error))
    return differences


def _step_errors(job: Job, actual: _AfterStep, reference: _Reference) -> dict[str, float]:
    start, step = reference.values(), actual.step
    names = [name for name in reference.state.weights if f"{GRADIENT}/{name}" in start]
    expected_report, reports = reference.engine.train(step).asnumpy(), actual.reports
    scalars, expected = _scalar_errors(job, expected_report, reports), reference.values()
    errors = {name: error for name, error in scalars.items() if name not in REPORT}

    # A wrong norm would scale every clipped gradient, and hide which one is at fault.
    unclip = _clip_factor(reference, expected_report) / (_clip_factor(reference, reports[0]) or 1)
    errors |= _tensor_errors(
        {f"the gradient of {name}": (f"{GRADIENT}/{name}", expected[f"{GRADIENT}/{name}"]) for name in reversed(names)},
        lambda name: ((place, values * unclip) for place, values in actual.slices(name)),
    )
    errors |= scalars

    # Adam magnifies noise in a tiny gradient, so updates are judged from the cards' own gradients.
    reference.apply(start, [actual.whole(f"{GRADIENT}/{name}") for name in names], step)
    expected = reference.values()
    errors |= _tensor_errors(
        {f"the update of {name}": (name, expected[name] - start[name]) for name in reference.state.weights},
        lambda name: ((place, values - start[name][as_index(place.region)]) for place, values in actual.slices(name)),
    )
    kinds: dict[str, dict[str, tuple[str, np.ndarray]]] = {}
    for name in reference.state.optimizer:
        kind, _, weight = name.partition("/")
        kinds.setdefault(kind, {})[f"{kind} of {weight}"] = name, expected[name]
    for kind in sorted(kinds.keys() - {GRADIENT}):
        errors |= _tensor_errors(kinds[kind], actual.slices)
    return errors


def _clip_factor(reference: _Reference, report: np.ndarray) -> float:
    max_norm, norm = reference.engine.step.update.max_norm, report[REPORT.index("grad_norm") - len(REPORT)]
    return 1.0 if max_norm is None else min(1.0, max_norm / (float(norm) + 1e-6))


def _scalar_errors(job: Job, expected: np.ndarray, reports: list[np.ndarray]) -> dict[str, float]:
    """Every rank reports the whole job's figures, so every rank's are compared."""
    figures = job.meta_model.figures

    def named(report: np.ndarray) -> dict[str, float]:
        loss = sum(figure.weight * float(value) for figure, value in zip(figures, report))
        return {"loss": loss, **dict(zip([*(figure.name for figure in figures), *REPORT], report.tolist()))}

    # A figure that is only reported, such as a mean margin, may well be near 0.
    floors = {figure.name: 1.0 for figure in figures if not figure.weight}
    return {
        name: max(
            error_ratio(abs(named(report)[name] - value), max(abs(value), floors.get(name, 0))) for report in reports
        )
        for name, value in named(expected).items()
    }


def _tensor_errors(
    expected: dict[str, tuple[str, np.ndarray]], slices_of: Callable[[str], Iterable[tuple[Placement, np.ndarray]]]
) -> dict[str, float]:
    """A tensor's L2 error over its L2 norm, floored at a thousandth of all of them: some have no true gradient."""
    floor = 1e-3 * math.hypot(*(_norm(values) for _, values in expected.values()))
    errors = {}
    for label, (name, values) in expected.items():
        worst_copy: dict[tuple, float] = {}
        for place, actual in slices_of(name):
            error = _norm(actual - values[as_index(place.region)])
            worst_copy[place.region] = max(worst_copy.get(place.region, 0.0), math.inf if math.isnan(error) else error)
        is_covered = sum(math.prod(stop - start for start, stop in region) for region in worst_copy) == values.size
        errors[label] = (
            error_ratio(math.hypot(*worst_copy.values()), max(_norm(values), floor)) if is_covered else math.inf
        )
    return errors


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))
