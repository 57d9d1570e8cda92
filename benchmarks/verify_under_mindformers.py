"""Runs a model that is built as MindFormers' Trainer builds it on four virtual cards, and compares it with one CPU.

    python benchmarks/verify_under_mindformers.py

The loss and every gradient must agree. It covers the cells that turn MindFormers' columns into our batch.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops

import mindtrain
from mindtrain import internals
from mindtrain.compat.importing import mindformers_module
from mindtrain.parallel.device import compiled_splits
from mindtrain.parallel.slices import as_index

SCRIPT = Path(__file__).resolve()
RANKS, ROWS, LENGTH, TOLERANCE = 4, 4, 16, 1e-4
DEGREES = {"data_parallel": 2, "model_parallel": 2, "use_seq_parallel": True, "vocab_emb_dp": False}
SETTINGS = {
    "type": "MindtrainQwen3Config", "seq_length": LENGTH, "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32,
    "num_hidden_layers": 1, "num_attention_heads": 2, "compute_dtype": "float32", "head_dim": 16,
}  # fmt: skip


class LossAndGradients(nn.Cell):
    """What their step does before it clips and updates."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.weights = network, ms.ParameterTuple(network.trainable_params())
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)

    def construct(self, *columns):
        loss = self.network(*columns)
        return loss, self.grad(self.network, self.weights)(*columns, ops.ones_like(loss))


def batch() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 64, (ROWS, LENGTH + 1), np.int32)
    # The data shards have different numbers of targets, which a mean of means would get wrong.
    mask = (rng.random(ids.shape) < np.linspace(0.2, 1, ROWS)[:, None]).astype(np.int32)
    return [ids, ids, mask]


def build(degrees: dict) -> nn.Cell:
    configs, networks = mindformers_module("tools"), mindformers_module("models")
    mindtrain.register_with_mindformers()
    model = configs.MindFormerConfig(arch={"type": "MindtrainQwen3ForCausalLM"}, model_config=SETTINGS)
    parallel = mindformers_module("modules.transformer").TransformerOpParallelConfig(**degrees)
    rows = ROWS // degrees.get("data_parallel", 1)
    return networks.build_network(model, {"parallel_config": parallel, "batch_size": rows})


def run_rank() -> None:
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_device("Ascend")
    communication.init()
    if os.environ["MS_ROLE"] == "MS_SCHED":
        return
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=RANKS, full_batch=True)
    step = LossAndGradients(internals.with_split_inputs(build(DEGREES))).set_train()
    step.compile(*map(ms.Tensor, batch()))
    step.init_parameters_data()
    splits, rank, expected = compiled_splits(step), communication.get_rank(), np.load("expected.npz")
    parts = [as_index(splits[w.name].placement(expected[w.name].shape, rank).region) for w in step.weights]
    for weight, part in zip(step.weights, parts):
        internals.overwrite(weight, expected[weight.name][part])
    loss, gradients = step(*map(ms.Tensor, batch()))
    errors = [abs(float(loss) / float(expected["loss"]) - 1)]
    for weight, part, gradient in zip(step.weights, parts, gradients):
        own = expected[f"gradient/{weight.name}"][part]
        errors.append(float(np.linalg.norm(gradient.asnumpy() - own) / np.linalg.norm(own)))
    Path(f"errors_{rank}.json").write_text(json.dumps(errors))


def compare() -> None:
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_device("CPU")
    reference = LossAndGradients(build({}))
    expected = {weight.name: weight.asnumpy() for weight in reference.weights}
    loss, gradients = reference(*map(ms.Tensor, batch()))
    expected |= {f"gradient/{weight.name}": own.asnumpy() for weight, own in zip(reference.weights, gradients)}
    np.savez("expected.npz", loss=loss.asnumpy(), **expected)
    launcher = [sys.executable, "-m", "mindtrain", "launch", "--virtual", f"--workers={RANKS}"]
    subprocess.run([*launcher, SCRIPT], stdout=subprocess.DEVNULL, check=True)
    errors = [error for rank in range(RANKS) for error in json.loads(Path(f"errors_{rank}.json").read_text())]
    print(f"The largest relative error of {len(errors)} is {np.max(errors):.1e}.")
    sys.exit(not np.max(errors) < TOLERANCE)


if __name__ == "__main__":
    if "MS_ROLE" in os.environ:
        run_rank()
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            compare()
