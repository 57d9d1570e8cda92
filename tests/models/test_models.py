"""Each family against transformers with PyTorch."""

import mindspore as ms
import numpy as np
import pytest
import torch
from helpers import (
    FAMILIES,
    MORE_FAMILIES,
    as_torch_names,
    cpu_engine,
    random_samples,
    small_recipe,
    torch_loss,
    torch_model,
    values,
)  # fmt: skip

STEPS, RATE, DECAY, MAX_NORM = 10, 3e-3, 0.1, 0.5


class Logits(ms.nn.Cell):
    def __init__(self, model):
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, *columns):
        hidden, _ = self.model.decode(*columns[:5])
        return self.model.head.projection(hidden, {"weight": self.model.head.projection.weight})


@pytest.fixture(scope="module", params=FAMILIES | MORE_FAMILIES)
def run(request, tmp_path_factory):
    """Ten steps on both sides. Each step has two rows, and each row packs two samples and some padding."""
    folder = tmp_path_factory.mktemp(request.param)
    reference = torch_model(request.param, folder / "model")
    samples = random_samples([9, 5, 6, 7] * STEPS)
    has_experts = "num_experts_per_tok" in (FAMILIES | MORE_FAMILIES)[request.param]
    overrides = {"model.model_config.moe_aux_loss_coeff": 0} if has_experts else {}
    overrides |= {
        "run_mode": "finetune",
        "runner_config.batch_size": 2,
        "lr_schedule.learning_rate": RATE,
        "optimizer.weight_decay": DECAY,
        "runner_wrapper": {"type": "MFTrainOneStepCell", "use_clip_grad": True, "max_grad_norm": MAX_NORM},
    }
    engine, state = cpu_engine(small_recipe(folder, samples, overrides, [{"type": "PackingHandler"}]))
    logits, batch = Logits(engine.model.backbone), engine.feeds["train_dataset"].passed(0)
    changed = batch[0].asnumpy().copy()
    changed[0, :9] = changed[0, :9][::-1]
    ours = {
        "logits": logits(*batch).asnumpy(),
        "logits_with_first_sample_changed": logits(ms.Tensor(changed), *batch[1:]).asnumpy(),
        "reports": [engine.train(0).asnumpy()],
        "gradients": as_torch_names(engine.model, values(state, "gradient/")),
    }
    ours["reports"] += [engine.train(step).asnumpy() for step in range(1, STEPS)]

    theirs = {
        "logits": [reference(torch.tensor([s["input_ids"]])).logits[0].detach() for s in samples[:2]],
        "losses": [],
        "norms": [],
    }
    groups = [{"params": [w], "weight_decay": DECAY * (w.ndim > 1)} for w in reference.parameters()]
    optimizer = torch.optim.AdamW(groups, RATE)
    for step in range(STEPS):
        for weight in reference.parameters():
            weight.grad = torch.zeros_like(weight)  # an expert that no token chose still decays
        loss = torch_loss(reference, samples[4 * step : 4 * step + 4])
        loss.backward()
        theirs["losses"].append(loss.item())
        theirs["norms"].append(torch.nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM).item())
        theirs.setdefault("gradients", {name: w.grad.clone() for name, w in reference.named_parameters()})
        optimizer.step()
    return ours, theirs


def test_packed_samples_have_the_logits_of_each_alone(run):
    ours, theirs = run
    np.testing.assert_allclose(ours["logits"][:14], np.concatenate(theirs["logits"]), atol=1e-4)


def test_changing_one_packed_sample_does_not_move_the_next(run):
    ours, _ = run
    moved = np.abs(ours["logits_with_first_sample_changed"] - ours["logits"])
    assert moved[:9].max() > 0.1
    assert moved[9:14].max() == 0


def test_gradients_match(run):
    ours, theirs = run
    assert ours["gradients"].keys() == theirs["gradients"].keys()
    for name, expected in theirs["gradients"].items():
        # An expert that no token chose must have no gradient at all.
        assert np.linalg.norm(ours["gradients"][name] - expected.numpy()) <= 1e-4 * expected.norm(), name


def test_ten_clipped_adamw_steps_match(run):
    ours, theirs = run
    assert min(theirs["norms"]) > MAX_NORM
    np.testing.assert_allclose([report[0] for report in ours["reports"]], theirs["losses"], rtol=1e-5)
    np.testing.assert_allclose([report[-3] for report in ours["reports"]], theirs["norms"], rtol=1e-4)
