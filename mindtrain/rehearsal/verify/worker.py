"""The program that each of `verify`'s ranks runs on its virtual card. It writes no metrics and no checkpoints."""

import os
import sys
from pathlib import Path

import numpy as np

from mindtrain.generation.predictor import Predictor
from mindtrain.parallel.device import serve_as_scheduler, start_device
from mindtrain.parallel.slices import Region, as_index
from mindtrain.rehearsal.verify import rank_files
from mindtrain.rehearsal.verify.rank_files import Groups, RankRecord, Request
from mindtrain.tasks.reference import needs_reference
from mindtrain.training.engine import Engine
from mindtrain.training.feed import Columns, Feed
from mindtrain.training.job import EVAL, TRAIN, prepare_job
from mindtrain.training.reference_pass import ReferencePass
from mindtrain.training.state import State


class _GivenWeights:
    description, is_pretrained = "given by verify", False

    def __init__(self, folder: Path) -> None:
        self.weights = rank_files.load_groups(folder / rank_files.WEIGHTS)

    def read(self, name: str, region: Region) -> np.ndarray:
        return self.weights[name][0][as_index(region)]


class _GivenFeed(Feed):
    def __init__(self, engine: Engine, key: str, inputs: Groups) -> None:
        super().__init__(engine.job.datasets[key], None, engine.job.layout, engine.rank, inputs=engine.model.inputs)
        self.key, self.given = key, inputs

    def columns(self, step: int | None) -> Columns:
        return super().columns(None) if step is None else tuple(self.given[f"{self.key}/{step}"])


def _train(engine: Engine, steps: range, inputs: Groups, weights: _GivenWeights) -> tuple[State, Groups]:
    engine.feeds = {key: _GivenFeed(engine, key, inputs) for key in engine.feeds}
    state = engine.compile(steps)
    state.load_weights(weights)
    results: Groups = {}
    if needs_reference(engine.job.task):
        results["pass"] = [ReferencePass(engine).share(engine.feeds[TRAIN].columns(0))]
    for step in steps:
        results[f"report/{step}"] = [engine.train(step).asnumpy().copy()]
        for name, held in state.tensors.items():
            results[f"{step}/{name}"] = [held.view(parameter.asnumpy()).copy() for parameter in held.parameters]
    if EVAL in engine.feeds:
        results["evaluation"] = [engine.evaluate(0)]
    return state, results


def _predict(predictor: Predictor, graphs: list[int], inputs: Groups, weights: _GivenWeights) -> tuple[State, Groups]:
    state = predictor.compile()
    state.load_weights(weights)
    return state, {"calls": [predictor(graph, inputs[f"call/{call}"]).copy() for call, graph in enumerate(graphs)]}


def main(folder: Path) -> None:
    request = Request.model_validate_json((folder / rank_files.REQUEST).read_bytes())
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        os.chdir(folder)
        serve_as_scheduler(request.recipe)
        return
    job = prepare_job(request.recipe, request.devices, request.chip, rows=request.rows, reads_inputs=False)
    job.problems.raise_any()
    os.chdir(folder)  # MindSpore leaves folders where it works
    rank, chip = start_device(job.recipe, job.layout)
    kernels = job.kernels(chip, verifies=True)
    inputs, weights = rank_files.load_groups(rank_files.inputs_of(folder, rank)), _GivenWeights(folder)
    if job.recipe.predicts:
        state, results = _predict(Predictor(job, rank, kernels), request.graphs, inputs, weights)
    else:
        engine = Engine(job, rank, kernels, np.array(request.rates))
        state, results = _train(engine, range(len(request.rates)), inputs, weights)
    rank_files.save_groups(rank_files.results_of(folder, rank), results)
    placements = {name: held.placement for name, held in state.tensors.items()}
    record = RankRecord(notes=kernels.notes, placements=placements)
    rank_files.record_of(folder, rank).write_text(record.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
