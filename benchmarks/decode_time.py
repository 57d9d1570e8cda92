"""Times each token of a long answer on the CPU, with the KV cache and without it.

    python benchmarks/decode_time.py

The CPU scores every slot of the cache, so a token's cost does not depend on its place in a text. What makes it grow
is the longest text that a graph is compiled for, so that is varied too.
"""

import os
import time

import numpy as np

os.environ.setdefault("GLOG_v", "3")

from mindtrain.checkpoint.sources import RandomWeights  # noqa: E402
from mindtrain.config.recipe import parse_recipe  # noqa: E402
from mindtrain.generation.decoding import Answer, Decoder  # noqa: E402
from mindtrain.generation.predictor import Predictor  # noqa: E402
from mindtrain.parallel.device import start_device  # noqa: E402
from mindtrain.parallel.host_group import HostGroup  # noqa: E402
from mindtrain.training.job import prepare_job  # noqa: E402

MODEL = dict(
    type="llama", vocab_size=32000, hidden_size=512, intermediate_size=1536, num_layers=4, num_heads=8, n_kv_heads=2
)
TIMED = 12


def milliseconds(length: int, use_past: bool) -> tuple[float, float]:
    """Return the median time a token at the start of a text of `length` tokens, and at its end."""
    settings = MODEL | {"seq_length": length, "use_past": use_past, "max_new_tokens": TIMED}
    recipe = parse_recipe(
        {"run_mode": "predict", "context": {"device_target": "CPU"}, "model": {"model_config": settings}}
    )
    job = prepare_job(recipe, 1, reads_inputs=False)
    start_device(recipe, job.layout)
    predictor = Predictor(job, 0, job.kernels(None))
    predictor.compile().load_weights(RandomWeights(job.meta_model, 0))
    decoder = Decoder(predictor, HostGroup(0, 1))

    def after(prompt: int) -> float:
        moments = [time.perf_counter() for _ in decoder.extend([Answer(0, [1] * prompt)], ())]
        return 1000 * float(np.median(np.diff(moments)))

    return after(1), after(length - TIMED)


if __name__ == "__main__":
    print("ms a token: at the start, at the end")
    for length in (128, 1024):
        for use_past in (True, False):
            first, last = milliseconds(length, use_past)
            print(f"{length:>5} tokens, use_past {use_past!s:<5} {first:8.1f} {last:8.1f}", flush=True)
