"""What each process of the sweep runs: `mindtrain run`, keeping prediction's logits in OUTPUT_DIR/calls."""

import itertools
import sys

import numpy as np

from mindtrain.cli import main
from mindtrain.generation.predictor import Predictor

_call, _numbers = Predictor.__call__, itertools.count()


def _recorded(self: Predictor, graph: int, columns: list[np.ndarray]) -> np.ndarray:
    results, number = _call(self, graph, columns), next(_numbers)
    if self.has_results:
        (folder := self.job.recipe.output_path / "calls").mkdir(exist_ok=True)
        for row, (tokens, own) in enumerate(zip(columns[0][self.own_rows], results), self.own_rows.start):
            np.savez(folder / f"row_{row}_call_{number:02}.npz", tokens=tokens, results=own)
    return results


if __name__ == "__main__":
    Predictor.__call__ = _recorded
    sys.exit(main(["run", *sys.argv[1:]]))
