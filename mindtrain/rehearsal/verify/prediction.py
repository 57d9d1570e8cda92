"""Comparing every rank's prefill and decode with the portable model on one CPU device."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mindtrain.config.recipe import with_overrides
from mindtrain.data.vision.processor import ImageColumns
from mindtrain.generation.decoding import Answer, Decoder
from mindtrain.generation.predictor import Predictor, shard_of
from mindtrain.generation.request import read_request
from mindtrain.kernels.choice import KernelChoice
from mindtrain.parallel.device import start_device
from mindtrain.parallel.host_group import ALONE
from mindtrain.parallel.layout import plan_layout
from mindtrain.rehearsal.card.host import Cards
from mindtrain.rehearsal.verify import Difference, error_ratio
from mindtrain.rehearsal.verify.ranks import run_ranks
from mindtrain.training.job import Job

TOKENS = 4


class _Recorded(Predictor):
    """Keeps each call, so that the cards are asked the same whatever they answer."""

    def __init__(self, job: Job, kernels: KernelChoice) -> None:
        super().__init__(job, 0, kernels)
        self.calls: list[tuple[int, Sequence[np.ndarray], np.ndarray]] = []

    def __call__(self, graph: int, columns: Sequence[np.ndarray]) -> np.ndarray:
        self.calls.append((graph, columns, super().__call__(graph, columns).copy()))
        return self.calls[-1][2]


def _reference_calls(
    job: Job, texts: list[list[int]], images: ImageColumns | None
) -> list[tuple[int, Sequence[np.ndarray], np.ndarray]]:
    recipe = with_overrides(job.recipe, {"context.device_target": "CPU", "predict_batch_size": job.layout.global_batch})
    single = replace(job, recipe=recipe, layout=plan_layout(recipe, 1))
    start_device(recipe, single.layout)
    predictor = _Recorded(single, single.kernels(None, verifies=True))
    predictor.compile().load_weights(job.weights)
    decoder = Decoder(predictor, ALONE)
    if job.task.scores_texts:
        decoder.scores(texts)
    else:
        list(
            zip(range(TOKENS), decoder.extend([Answer(number, text) for number, text in enumerate(texts)], (), images))
        )
    return predictor.calls


def verify_prediction(job: Job, cards: Cards, folder: Path) -> list[Difference]:
    """Return the relative error of each call's results, on each rank of the last stage, for one batch of prompts."""
    asked = read_request(job)
    job, layout = asked.job, job.layout
    prompts = [asked.prompts[row % len(asked.prompts)] for row in range(layout.global_batch)]
    calls = _reference_calls(job, [prompt.input_ids for prompt in prompts], asked.image_columns(prompts))
    inputs = {f"call/{number}": list(columns) for number, (_, columns, _) in enumerate(calls)}
    ranks = run_ranks(job, cards, folder, [inputs] * layout.ranks, graphs=[graph for graph, _, _ in calls])
    differences = []
    for number, (_, _, expected) in enumerate(calls):
        for rank in range(layout.ranks - layout.stage_ranks, layout.ranks):
            own, actual = expected[shard_of(layout, rank)], ranks[rank].values["calls"][number]
            error = error_ratio(float(np.linalg.norm(actual - own)), float(np.linalg.norm(own)))
            differences.append(Difference(number + 1, f"rank {rank}'s result", error))
    return differences
