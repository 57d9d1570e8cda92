"""The loop that extends a batch of prompts a token at a time. Every rank runs it, in step with the others."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mindtrain.data.vision.processor import ImageColumns
from mindtrain.errors import MindtrainError
from mindtrain.generation.pictures import with_images
from mindtrain.generation.predictor import DECODE, PREFILL, Predictor
from mindtrain.generation.sampling import next_token
from mindtrain.parallel.host_group import HostGroup
from mindtrain.rows import Prompts


class NonFiniteLogits(MindtrainError):
    """Every rank raises this at the same token, so they can all go on."""


@dataclass
class Answer:
    number: int
    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    """This is `stop` if the last of `tokens` is an end token, and `length` if a limit was reached."""

    @property
    def text_so_far(self) -> list[int]:
        return [*self.prompt, *self.tokens]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (place for place, (one, other) in enumerate(zip(first, second)) if one != other)
    return next(differing, min(len(first), len(second)))


class Decoder:
    def __init__(self, predictor: Predictor, hosts: HostGroup) -> None:
        self.predictor, self.hosts, self.job = predictor, hosts, predictor.job
        self.length, self.batch = self.job.rows.seq_length, self.job.layout.global_batch
        self._cached: list[Sequence[int]] = []
        """For each row, the tokens whose keys and values are in the cache."""

    def _filled(self, texts: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        return [*texts, *[[0]] * (self.batch - len(texts))]

    def _shared(self, own: Any) -> np.ndarray:
        """Return one value for each row of the batch, given those of this rank's rows."""
        values = np.zeros(self.batch)
        if self.predictor.has_results:
            values[self.predictor.own_rows] = own()
        return self.hosts.sum(values)

    def read(self, texts: Sequence[Sequence[int]], images: ImageColumns | None = None, cached: int = 0) -> np.ndarray:
        """Pass whole texts through the model, and return the next-token logits or score of this rank's rows.

        The cache already holds the first `cached` tokens of each.
        """
        predictor, texts = self.predictor, self._filled(texts)
        width, self._cached = predictor.widths[PREFILL], []
        # Prefill writes whole chunks, so one that started between two could overrun the cache.
        first = min(cached, min(map(len, texts)) - 1) // width * width
        results = [
            predictor(PREFILL, with_images(Prompts.of(texts, np.array([start]), width, self.length), images, True))
            for start in range(first, max(map(len, texts)), width)
        ]
        self._cached = texts
        if not predictor.has_results:
            return results[0]
        own = enumerate(texts[predictor.own_rows])
        return np.stack([results[(len(text) - 1 - first) // width][row] for row, text in own])

    def scores(self, texts: Sequence[Sequence[int]]) -> list[float]:
        results = self.read(texts)
        return self._shared(lambda: results[:, 0])[: len(texts)].tolist()

    def extend(
        self,
        answers: list[Answer],
        end_tokens: Collection[int],
        images: ImageColumns | None = None,
        max_new_tokens: int | None = None,
        reuses_cache: bool = False,
    ) -> Iterator[None]:
        """Add a token to each unfinished answer, and yield, until all have finished.

        With `reuses_cache`, what the prompts share with the texts of the last call is not read again.
        """
        most = max_new_tokens or self.job.choice.config.max_new_tokens or self.length
        prompts = [answer.prompt for answer in answers]
        cached = min(map(_shared_length, prompts, self._cached), default=0) if reuses_cache else 0
        logits = self.read(prompts, images, cached)
        while True:
            for answer, token in zip(answers, self._choose(answers, logits)):
                if answer.finish_reason is None:
                    answer.tokens.append(token)
                    is_full = len(answer.tokens) >= min(most, self.length - len(answer.prompt))
                    answer.finish_reason = "stop" if token in end_tokens else "length" if is_full else None
            yield
            if all(answer.finish_reason for answer in answers):
                return
            texts = self._filled([answer.text_so_far for answer in answers])
            if len(self.predictor.graphs) == 1:
                logits = self.read(texts, images)
            else:
                newest = np.array([len(text) - 1 for text in texts])
                logits = self.predictor(DECODE, with_images(Prompts.of(texts, newest, 1, self.length), images, False))
                self._cached = texts

    def _choose(self, answers: list[Answer], logits: np.ndarray) -> list[int]:
        def own_tokens() -> np.ndarray:
            tokens = np.zeros(len(logits))
            for row, answer in enumerate(answers[self.predictor.own_rows]):
                if answer.finish_reason is None and np.isfinite(logits[row]).all():
                    stream = (self.job.recipe.seed, answer.number)
                    tokens[row] = next_token(logits[row], answer.text_so_far, self.job.choice.config, stream)
                elif answer.finish_reason is None:
                    tokens[row] = -1
            return tokens

        tokens = self._shared(own_tokens).astype(int).tolist()
        if -1 in tokens:
            raise NonFiniteLogits(
                f"The logits for prompt {answers[tokens.index(-1)].number + 1} are not finite. "
                "Look at the weights, or try a wider compute_dtype."
            )
        return tokens
