"""Multi-token prediction and the routers' own learning, against the formulas of the DeepSeek-V3 report in PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import as_torch_names, cpu_engine, random_samples, ready_job, small_recipe, torch_model, values
from mindspore import Tensor
from torch import nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as theirs
from weight_helpers import SETTINGS, job_for, save_at_mp

from mindtrain.errors import InputError
from mindtrain.export.exporting import export
from mindtrain.layers.expert_choice import bias_step

DEPTH, FACTOR, BALANCE, Z, RATE = 2, 0.4, 0.05, 0.02, 0.01
KEYS = {
    "mtp_depth": DEPTH,
    "mtp_loss_factor": FACTOR,
    "moe_aux_loss_coeff": BALANCE,
    "moe_z_loss_coeff": Z,
    "moe_router_bias_update_rate": RATE,
}
OVERRIDES = {f"{SETTINGS}.{key}": value for key, value in KEYS.items()}


def with_modules(folder):
    """Return a model of one dense layer, whose further layers are the modules, under the published names."""
    model = torch_model("deepseek_v3", num_hidden_layers=1 + DEPTH)
    for layer in model.model.layers[1:]:
        layer.enorm, layer.hnorm, final = (theirs.DeepseekV3RMSNorm(36) for _ in range(3))
        layer.shared_head, layer.eh_proj = nn.ModuleDict({"norm": final}), nn.Linear(72, 36, bias=False)
        for norm in (layer.enorm, layer.hnorm, final):
            norm.weight.data += 0.2 * torch.randn(36)
    model.config.update({"num_hidden_layers": 1, "num_nextn_predict_layers": DEPTH})
    model.save_pretrained(folder)
    return model


def figures_of(model, samples):
    """The samples make one row. Return its figures, and how many tokens chose each expert in each module."""
    routed, losses = {depth: [] for depth in range(1, 1 + DEPTH)}, [0] * (1 + DEPTH)
    for depth, layer in enumerate(model.model.layers[1:], 1):
        layer.mlp.gate.register_forward_hook(
            lambda gate, given, result, depth=depth: routed[depth].append((given[0][0] @ gate.weight.T, result[0]))
        )
    for sample in samples:
        ids, labels = torch.tensor([sample["input_ids"]]), torch.tensor(sample["labels"])
        hidden = model.model(ids, use_cache=False).last_hidden_state
        angles = model.model.rotary_emb(hidden, torch.arange(len(labels))[None])
        causal = torch.full((1, 1, len(labels), len(labels)), -torch.inf).triu(1)
        for depth, layer in enumerate(model.model.layers):
            if depth:
                later = model.model.embed_tokens(nn.functional.pad(ids[:, depth:], (0, depth)))
                joined = layer.eh_proj(torch.cat([layer.enorm(later), layer.hnorm(hidden)], -1))
                hidden = layer.shared_head.norm(layer(joined, causal, position_embeddings=angles))
            logits = model.lm_head(hidden)[0, : -1 - depth]
            losses[depth] += nn.functional.cross_entropy(logits, labels[1 + depth :], reduction="sum")
    targets = sum(label != -100 for sample in samples for label in sample["labels"][1:])
    figures = dict(zip(["lm_loss", "mtp_loss_1", "mtp_loss_2"], (loss / targets for loss in losses)))
    figures |= {"load_balancing_loss": 0, "z_loss": 0}
    counts = {}
    for depth, calls in routed.items():
        logits, chosen = map(torch.cat, zip(*calls))
        shares = logits.topk(3).indices.flatten().bincount(minlength=12) / chosen.numel()
        scores = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
        figures["load_balancing_loss"] += 12 * (scores.mean(0) * shares).sum()
        figures["z_loss"] += logits.logsumexp(1).square().mean()
        counts[depth] = chosen.flatten().bincount(minlength=12)
    return figures, counts


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    folder, samples = tmp_path_factory.mktemp("lookahead"), random_samples([7, 5])
    model = with_modules(folder / "model")
    engine, state = cpu_engine(small_recipe(folder, samples, OVERRIDES, [{"type": "PackingHandler"}]))
    report = dict(zip((figure.name for figure in engine.model.figures), engine.train(0).asnumpy()))
    return model, *figures_of(model, samples), engine.model, state, report


def test_each_module_learns_the_token_one_further_on_within_its_own_sample(step):
    model, figures, _, network, state, report = step
    assert {name: report[name] for name in figures} == pytest.approx({k: v.item() for k, v in figures.items()}, 1e-5)
    loss = figures["lm_loss"] + FACTOR * (figures["mtp_loss_1"] + figures["mtp_loss_2"]) / DEPTH
    (loss + BALANCE * figures["load_balancing_loss"] + Z * figures["z_loss"]).backward()
    gradients = as_torch_names(network, values(state, "gradient/"))
    for name, weight in model.named_parameters():
        expected = np.zeros(weight.shape) if weight.grad is None else weight.grad.numpy()
        assert np.linalg.norm(gradients[name] - expected) <= 1e-4 * np.linalg.norm(expected), name


def test_a_routers_bias_moves_against_its_experts_loads(step):
    model, _, counts, _, state, _ = step
    for depth, chosen in counts.items():
        moved = values(state)[f"layers.{depth}.mlp.router.bias"]
        moved -= model.model.layers[depth].mlp.gate.e_score_correction_bias.numpy()
        np.testing.assert_allclose(moved, RATE * np.sign(3 - chosen.numpy()), atol=1e-6)


def test_a_load_that_only_rounding_takes_from_the_mean_leaves_the_bias_alone():
    assert bias_step(Tensor(np.float32([1, 3.0000005, 5, 2.9999998]))).asnumpy().tolist() == [1, 0, -1, 0]


def test_the_bias_moves_by_default_except_in_fine_tuning():
    torch_model("deepseek_v3", "model")
    rates = [job_for(".", run_mode=mode).choice.config.moe_router_bias_update_rate for mode in ("train", "finetune")]
    assert rates == [0.001, 0]


def test_the_modules_are_exported_and_a_model_that_does_not_ask_for_them_does_without():
    model, ids = with_modules("model"), torch.arange(9)[None]
    saved = save_at_mp(job_for(".", **OVERRIDES), Path("saved"), 1)
    export(saved, Path("exported"))
    tensors = safetensors.torch.load_file("exported/model.safetensors")
    assert torch.equal(tensors["model.layers.2.eh_proj.weight"], model.model.layers[2].eh_proj.weight)
    assert torch.equal(tensors["model.layers.2.shared_head.head.weight"], model.lm_head.weight)
    loaded = transformers.AutoModelForCausalLM.from_pretrained("exported", attn_implementation="eager")
    assert loaded.config.num_nextn_predict_layers == DEPTH and torch.equal(loaded(ids).logits, model(ids).logits)

    assert len(job_for(".", pretrained_model_dir="exported", **OVERRIDES).meta_model.sections()[1]) == 1 + DEPTH
    for start in ({}, {"load_checkpoint": "saved"}, {"load_checkpoint": "saved", "run_mode": "predict", **OVERRIDES}):
        assert len(job_for(".", **start).meta_model.sections()[1]) == 1


def test_a_task_without_the_language_models_head_cannot_have_the_modules():
    with_modules("model")
    pair = {"chosen_input_ids": [5, 6], "rejected_input_ids": [5, 7]}
    with pytest.raises(InputError, match="Set num_nextn_predict_layers to 0"):
        ready_job(small_recipe(".", [pair], OVERRIDES | {"task.type": "reward"}))


def test_the_modules_must_share_the_last_stage():
    overrides = {f"{SETTINGS}.num_nextn_predict_layers": 2, f"{SETTINGS}.offset": [1, -1]}
    with pytest.raises(InputError, match="offset: the 2 layers of multi-token prediction .* has only 1"):
        ready_job("deepseek_v3/tiny", overrides)
