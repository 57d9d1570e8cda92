"""Training an adapter on the CPU, against PEFT with PyTorch."""

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from helpers import metrics, random_samples, relative_error, small_recipe, torch_loss, torch_model
from peft_helpers import FROM_FOLDER, assert_same_logits, load_model, peft_adapter

import mindtrain
from mindtrain.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RATE, SAMPLES = 3e-3, random_samples([9, 16, 5, 12, 14, 7, 16, 10])
ADAMW = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.1}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"], "use_rslora": True}),
        (
            "qwen3_moe",
            {"num_hidden_layers": 2, "num_experts": 3},
            {"target_modules": "all-linear", "trainable_token_indices": {"embed_tokens": [70, 9], "lm_head": [70, 9]}},
        ),
    ],
)
def test_four_steps_and_both_exports_match_peft(family, changes, options):
    expected = peft_adapter(torch_model(family, "model", **changes), **options)
    keys = {"optimizer": {"type": "AdamW", **ADAMW}, "lr_schedule.learning_rate": RATE, "runner_config.batch_size": 2}
    output = mindtrain.train(small_recipe(".", SAMPLES, keys | FROM_FOLDER))

    trained = [weight for weight in expected.parameters() if weight.requires_grad]
    optimizer, losses, norms = torch.optim.AdamW(trained, RATE, **ADAMW), [], []
    for step in range(4):
        optimizer.zero_grad(set_to_none=False)
        losses.append(loss := torch_loss(expected, SAMPLES[2 * step : 2 * step + 2]))
        loss.backward()
        norms.append(torch.cat([weight.grad.reshape(-1) for weight in trained]).norm())
        optimizer.step()
    lines = metrics(output)
    np.testing.assert_allclose([line["loss"] for line in lines], [loss.item() for loss in losses], rtol=1e-5)
    np.testing.assert_allclose([line["grad_norm"] for line in lines], norms, rtol=1e-4)

    assert main(["export", str(output), "merged"]) == main(["export", str(output), "again", "--adapter"]) == 0
    expected.save_pretrained("theirs")
    ours, theirs = (
        safetensors.torch.load_file(f"{folder}/adapter_model.safetensors") for folder in ("again", "theirs")
    )
    assert max(relative_error(ours[name], theirs[name]) for name in ours) < 1e-4
    assert_same_logits(load_model("merged"), expected)
    assert_same_logits(peft.PeftModel.from_pretrained(load_model("model"), "again"), expected)
