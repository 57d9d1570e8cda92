"""The child process that plays one rank. It has no `Trainer`, so it cannot write metrics or checkpoints."""

import os
import sys
from pathlib import Path

import mindspore as ms
import numpy as np

from mindtrain import internals
from mindtrain.errors import InputError
from mindtrain.generation.predictor import Predictor
from mindtrain.parallel.cards import chip_family
from mindtrain.parallel.device import start_device
from mindtrain.rehearsal.card.toolkit import LIBRARY_VARIABLE
from mindtrain.rehearsal.ranks import CompiledRank, Request
from mindtrain.tasks.reference import needs_reference
from mindtrain.training.engine import Engine
from mindtrain.training.job import prepare_job
from mindtrain.training.reference_pass import ReferencePass


def play_rank(request: Request, result: CompiledRank) -> None:
    recipe = request.recipe
    job = prepare_job(recipe, request.devices, request.chip, rows=request.rows, reads_inputs=False)
    job.problems.raise_any()
    os.chdir(result.graph.parent)  # the dry run leaves folders where it works
    ms.runtime.dispatch_threads_num(2)  # with one, the overflow test's branch never returns
    start_device(recipe, job.layout, chip=request.chip)
    if standin := os.environ.get(LIBRARY_VARIABLE):
        internals.name_simulated_chip(standin, request.chip, chip_family(request.chip))
    kernels = job.kernels(request.chip)
    kernels.assumes_balance = request.plans_memory
    if recipe.predicts:
        _play_predictor(Predictor(job, result.rank, kernels), request, result)
    else:
        _play_engine(Engine(job, result.rank, kernels, np.array(request.rates)), request, result)
    result.notes = kernels.notes


def _play_predictor(predictor: Predictor, request: Request, result: CompiledRank) -> None:
    predictor.compile()
    result.graph.write_bytes(internals.compiled_graph(predictor.graphs[0]))
    for decode in predictor.graphs[1:]:
        result.decode_graph = result.graph.with_suffix(".decode.mindir")
        result.decode_graph.write_bytes(internals.compiled_graph(decode))
    for number in range(len(predictor.graphs) * request.plans_memory):
        predictor(number, predictor.blank(number))


def _play_engine(engine: Engine, request: Request, result: CompiledRank) -> None:
    recipe = request.recipe
    engine.compile(range(1))
    result.graph.write_bytes(internals.compiled_graph(engine.graph))
    if recipe.evaluates:
        result.evaluation_graph = result.graph.with_suffix(".eval.mindir")
        result.evaluation_graph.write_bytes(internals.compiled_graph(engine.evaluation))
    forward = ReferencePass(engine) if needs_reference(engine.job.task) else None
    if not request.plans_memory:
        return
    # The dry run allocates as a real step would, and computes nothing.
    if forward:
        forward.share(next(iter(engine.feeds.values())).columns(None))
    if recipe.trains:
        engine.train(None).asnumpy()
    if recipe.evaluates:
        engine.evaluate(None)


def main() -> None:
    path = Path(sys.argv[1])
    result = CompiledRank(
        rank=int(os.environ["RANK_ID"]), graph=path.with_suffix(".mindir"), log=path.with_suffix(".log")
    )
    try:
        play_rank(Request.model_validate_json(sys.stdin.buffer.read()), result)
    except InputError as error:
        result.refusals = error.problems
    path.write_text(result.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main()
