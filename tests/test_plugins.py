"""A task and an optimiser from a `register_path` folder, with no change to the package."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    as_torch_names,
    cpu_engine,
    metrics,
    random_samples,
    relative_error,
    save_recipe,
    small_recipe,
    stored_tensors,
    torch_model,
    values,
)

from mindtrain import registry
from mindtrain.cli import main
from mindtrain.rehearsal.verify import TOLERANCE

PLUGINS = Path(__file__).parent / "plugins"
SAMPLES = random_samples([9, 16, 5, 12])
GAMMA, RATE, DECAY = 1.5, 0.01, 0.1
KEYS = {
    "register_path": str(PLUGINS),
    "task": {"type": "focal", "gamma": GAMMA},
    "optimizer": {"type": "RowNovoGrad", "weight_decay": DECAY},
    "lr_schedule.learning_rate": RATE,
    "runner_config.batch_size": 2,
}


@pytest.fixture(autouse=True)
def _forget_the_plugins():
    yield
    registry.forget_user_code()


def test_each_plugin_is_under_60_lines():
    lengths = {file.name: len(file.read_text().splitlines()) for file in PLUGINS.glob("*.py")}
    assert {"focal.py", "novograd.py"} <= lengths.keys() and max(lengths.values()) < 60


def focal_figures(model, samples):
    """Return the focal loss, and the mean probability of a target."""
    per_sample = []
    for sample in samples:
        logits, labels = model(torch.tensor([sample["input_ids"]])).logits[0, :-1], torch.tensor(sample["labels"][1:])
        per_sample.append(-torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
    logs = torch.cat(per_sample)
    return (-((1 - logs.exp()) ** GAMMA) * logs).mean(), logs.exp().mean()


def novograd_step(tensors, gradients):
    """Change the weights and the state in `tensors`, which has a checkpoint's names."""
    for name, gradient in gradients.items():
        if gradient.ndim > 1:
            rows = 0.5 * tensors.get(f"row_squares/{name}", 0) + 0.5 * (gradient**2).sum(-1, keepdims=True)
            step = 0.9 * tensors.get(f"momentum/{name}", 0) + gradient / (rows**0.5 + 1e-8) + DECAY * tensors[name]
            tensors |= {f"row_squares/{name}": rows, f"momentum/{name}": step}
        else:
            total = 0.5 * tensors.get(f"squares/{name}", np.zeros(1)) + 0.5 * (gradient**2).sum()
            tensors[f"squares/{name}"], step = total, gradient / (total**0.5 + 1e-8)
        tensors[name] = tensors[name] - RATE * step


def test_the_loss_and_the_update_follow_their_formulas_across_a_save_and_a_resume(tmp_path):
    # Large weights make some targets likely, where the focal loss is far from the plain one.
    reference = torch_model("qwen3", tmp_path / "model", num_hidden_layers=1, initializer_range=0.3)
    greedy = [reference.generate(torch.tensor([[first]]), max_new_tokens=9)[0].tolist() for first in (3, 4)]
    samples = [SAMPLES[0], *({"input_ids": ids, "labels": ids} for ids in greedy), SAMPLES[1]]
    saving = {"callbacks": [{"type": "CheckpointMonitor", "prefix": "run", "save_checkpoint_steps": 1}]}
    recipe = small_recipe(tmp_path, samples, KEYS | saving)

    engine, state = cpu_engine(recipe)
    expected, (loss, probability) = values(state), focal_figures(reference, samples[:2])
    loss.backward()
    assert engine.train(0).asnumpy()[:2] == pytest.approx([loss.item(), probability.item()], rel=1e-4)
    for name, gradient in as_torch_names(engine.model, values(state, "gradient/")).items():
        assert relative_error(gradient, reference.get_parameter(name).grad) < 1e-4, name
    novograd_step(expected, values(state, "gradient/"))
    engine.train(1)
    novograd_step(expected, values(state, "gradient/"))

    assert main(["run", "--config", save_recipe(recipe)]) == 0
    assert metrics("output")[0]["target_probability"] == pytest.approx(probability.item(), rel=1e-4)
    resuming = ["--load_checkpoint=output/checkpoint/run-00000001", "--resume_training=True", "--output_dir=resumed"]
    assert main(["run", "--config", "recipe.yaml", *resuming]) == 0
    assert [step["step"] for step in metrics("resumed")][-1:] == [2]
    saved = stored_tensors("resumed/checkpoint/run-00000002")
    assert {name: tensor.shape for name, tensor in saved.items()} == {name: t.shape for name, t in expected.items()}
    for name, tensor in saved.items():
        assert relative_error(tensor, expected[name]) < 1e-4, name


def test_four_cards_with_tensor_parallelism_and_a_sharded_optimiser_agree_with_one_device(tmp_path, capsys):
    """The model also has a weight that `update_state` changes, which `verify` must not take for a fault."""
    layout = {
        "model.arch.type": "DriftingLlama",
        "use_parallel": True,
        "parallel_config": {"data_parallel": 2, "model_parallel": 2},
        "parallel.enable_parallel_optimizer": True,
        "parallel.parallel_optimizer_config.parallel_optimizer_threshold": 0,
        "runner_config.batch_size": 1,
    }
    code = main(["verify", "--json", "--config", save_recipe(small_recipe(tmp_path, SAMPLES, KEYS | layout))])
    report = json.loads(capsys.readouterr().out)
    assert (code, report["errors"]) == (0, []) and report["layout"].startswith("dp 2 x mp 2")
    assert 0 < report["max_relative_error"] < TOLERANCE
    # Each step has 6 scalars, 11 gradients, 12 updates, two kinds of state for 8 matrices, and one for 3 gains.
    assert report["compared"] == 2 * (6 + 11 + 12 + 2 * 8 + 3)
