"""From one row's logits to its next token, with the filters in the order in which transformers applies them."""

from collections.abc import Sequence

import numpy as np

from mindtrain.config.generation import GenerationKeys


def penalised(logits: np.ndarray, so_far: Sequence[int], penalty: float) -> np.ndarray:
    if penalty == 1:
        return logits
    seen = np.unique(so_far)
    seen, logits = seen[seen < len(logits)], logits.copy()  # An image token has no logit.
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    return logits


def probabilities(logits: np.ndarray, settings: GenerationKeys) -> np.ndarray:
    scaled = logits.astype(np.float64) / settings.temperature
    if 0 < settings.top_k < len(scaled):
        scaled[scaled < np.partition(scaled, -settings.top_k)[-settings.top_k]] = -np.inf
    weights = np.exp(scaled - scaled.max())
    if settings.top_p < 1:
        order = np.argsort(-weights, kind="stable")
        before = np.cumsum(weights[order]) - weights[order]
        weights[order[1:][before[1:] >= settings.top_p * weights.sum()]] = 0
    return weights / weights.sum()


def next_token(logits: np.ndarray, so_far: Sequence[int], settings: GenerationKeys, stream: Sequence[int]) -> int:
    """`stream` seeds the draw, so that a prompt's answer does not depend on its batch or on the layout."""
    logits = penalised(logits, so_far, settings.repetition_penalty)
    if not settings.do_sample:
        return int(logits.argmax())
    return int(np.random.default_rng([*stream, len(so_far)]).choice(len(logits), p=probabilities(logits, settings)))
