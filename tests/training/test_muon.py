"""Muon, parameter groups and the z-loss together, against PyTorch's optimisers on transformers' models."""

import mindspore as ms
import numpy as np
import pytest
import torch
from helpers import as_torch_names, cpu_engine, random_samples, relative_error, small_recipe, torch_model, values

from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.packing import padded
from mindtrain.layers.weights import Role, WeightSpec, lazy_weight
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.training.job import prepare_job
from mindtrain.training.optimizers import Muon
from mindtrain.training.optimizers.building import state_bytes
from mindtrain.training.optimizers.whole_matrices import team_size

RATE, DECAY, Z_LOSS, STEPS = 0.01, 0.1, 0.02, 3
SAMPLES = random_samples([16, 13] * STEPS)
GROUPS = [
    {"params": ["k_proj", "lm_head"], "lr_scale": 3, "weight_decay": 0.5},
    {"params": "o_proj", "use_muon": False, "learning_rate": 0.002},
    {"params": r"experts\.\d+\.down", "lr_schedule": {"type": "linear", "learning_rate": 0.03}},
]


def torch_figures(model, samples):
    logits = torch.cat([model(torch.tensor([sample["input_ids"]])).logits[0, :-1] for sample in samples])
    labels = torch.tensor([label for sample in samples for label in sample["labels"][1:]])
    return torch.nn.functional.cross_entropy(logits, labels), logits[labels != -100].logsumexp(1).square().mean()


def torch_step(model, step, optimizers):
    for name, weight in model.named_parameters():
        rate, decay = RATE, DECAY * (weight.ndim > 1)
        if "k_proj" in name or "lm_head" in name:
            rate, decay = 3 * RATE, 0.5
        elif "o_proj" in name:
            rate = 0.002
        elif "experts" in name and "down" in name:
            rate = 0.03 * (1 - step / STEPS)
        if name not in optimizers:
            is_hidden = weight.ndim == 2 and not any(word in name for word in ("embed", "lm_head", "o_proj"))
            optimizers[name] = (
                torch.optim.Muon([weight], adjust_lr_fn="match_rms_adamw")
                if is_hidden
                else torch.optim.AdamW([weight], betas=(0.95, 0.95))
            )
        optimizers[name].param_groups[0] |= {"lr": rate, "weight_decay": decay}
        optimizers[name].step()


def copied(tensors):
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """A dense and a sparse layer. AdamW magnifies noise in a tiny gradient, so PyTorch's updates take our gradients."""
    folder = tmp_path_factory.mktemp("muon")
    model = torch_model("qwen3_moe", folder / "model", num_hidden_layers=2, num_experts=3)
    keys = {
        "run_mode": "finetune",
        "model.model_config.moe_aux_loss_coeff": 0,
        "runner_config.batch_size": 2,
        "lr_schedule.learning_rate": RATE,
        "optimizer": {"type": "Muon", "weight_decay": DECAY, "param_groups": GROUPS},
        "task.z_loss": Z_LOSS,
    }
    engine, state = cpu_engine(small_recipe(folder, SAMPLES, keys))
    results, optimizers = [], {}
    for step in range(STEPS):
        start = copied(model.named_parameters())
        ours = {"figures": engine.train(step).asnumpy()[:2]}
        ours["gradients"] = as_torch_names(engine.model, values(state, "gradient/"))
        ours["weights"] = as_torch_names(engine.model, values(state))
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        loss, z_loss = torch_figures(model, SAMPLES[2 * step : 2 * step + 2])
        (loss + Z_LOSS * z_loss).backward()
        theirs = {"figures": [loss.item(), z_loss.item()]}
        theirs["gradients"] = copied((name, weight.grad) for name, weight in model.named_parameters())
        for name, weight in model.named_parameters():
            weight.grad = torch.tensor(ours["gradients"][name])
        with pytest.MonkeyPatch.context() as patch:
            # PyTorch iterates in bfloat16 even on a CPU, which would hide any error below a few per cent.
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            torch_step(model, step, optimizers)
        theirs["weights"] = copied(model.named_parameters())
        results.append((start, ours, theirs))
        model.load_state_dict({name: torch.tensor(weight) for name, weight in ours["weights"].items()})
    return engine, results


def test_every_update_matches_pytorchs_muon_and_adamw(steps):
    for start, ours, theirs in steps[1]:
        for name, weight in theirs["weights"].items():
            assert relative_error(ours["weights"][name] - start[name], weight - start[name]) < 1e-4, name


def test_the_z_loss_and_its_gradients_match_pytorchs(steps):
    assert [(figure.name, figure.weight) for figure in steps[0].model.figures[:2]] == [
        ("lm_loss", 1),
        ("lm_z_loss", Z_LOSS),
    ]
    for _, ours, theirs in steps[1]:
        np.testing.assert_allclose(ours["figures"], theirs["figures"], rtol=1e-5)
        for name, expected in theirs["gradients"].items():
            assert np.linalg.norm(ours["gradients"][name] - expected) <= 1e-4 * np.linalg.norm(expected), name


def test_evaluation_reports_the_plain_cross_entropy(steps):
    assert steps[0].model.evaluation_report([2.0, 30.0]) == {"loss": 2.0, "perplexity": pytest.approx(np.e**2)}


def matrix(name, shape, ranks=1):
    made = lazy_weight(padded(WeightSpec(shape, (None,) * len(shape), 0, 0, Role.MATRIX), ranks), ms.float32)
    made.name = name
    return made


def test_the_original_scaling_without_nesterov_matches_pytorchs_own_bfloat16_and_ignores_padding():
    shapes, options = [(45, 8), (8, 24)], {"momentum": 0.8, "nesterov": False, "adjust_lr_fn": "original"}
    weights = [matrix("tall", shapes[0], ranks=4), matrix("wide", shapes[1])]
    ours = Muon(weights, KernelChoice(), Mesh(Layout(1, 1, 1)), ns_steps=3, **options)
    ours.init_parameters_data()
    expected = [torch.zeros(shape) for shape in shapes]
    theirs = torch.optim.Muon(expected, 0.1, weight_decay=0, ns_steps=3, **options)
    ms.set_context(mode=ms.GRAPH_MODE)
    torch.manual_seed(0)
    for count in range(2):
        for own in expected:
            own.grad = torch.randn_like(own)
        theirs.step()
        grads = np.pad(expected[0].grad.numpy(), ((0, 64 - 45), (0, 0))), expected[1].grad.numpy()
        ours(ms.mutable(tuple(map(ms.Tensor, grads))), ms.Tensor(np.float32(0.1)), ms.Tensor(np.int32(count)))
    tall, wide = (own.asnumpy() for own in ours.weights)
    assert max(relative_error(tall[:45], expected[0]), relative_error(wide, expected[1])) < 0.03
    assert not tall[45:].any()


def muon_for(recipe, keys):
    job = prepare_job(load_recipe(recipe, {"optimizer": {"type": "Muon"}} | keys), None, reads_inputs=False)
    job.problems.raise_any()
    weights = job.meta_model.weights_of(0)
    trained = [weight for weight in weights if weight.requires_grad]
    return state_bytes(job.recipe.optimizer, trained, Mesh(job.layout, connect=False))


def test_adamw_keeps_the_tables_their_adapters_and_vectors_and_has_twice_the_state():
    keys = {"pet_config.target_modules": "up_proj,embed_tokens,lm_head", "pet_config.modules_to_save": ["norm"]}
    sizes = {name: state.per_element for name, state in muon_for("quickstart", keys).items()}
    assert {name for name in sizes if not name.startswith("layers.")} >= {"embedding.lora_a", "head.lora_b"}
    assert sizes == {name: 4 if ".up.lora_" in name else 8 for name in sizes}
    sizes = muon_for("qwen2_moe/tiny", {})
    assert [sizes[f"layers.0.mlp.{name}"].per_element for name in ("router.weight", "shared.score")] == [4, 8]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer.swap": True}, "optimizer.swap: offloading Muon's state is not supported"),
        ({"optimizer.qk_clip_threshold": 100}, "optimizer.qk_clip_threshold: clipping"),
        ({"optimizer.param_groups": [{"params": "norm", "use_muon": True}]}, "0.use_muon: .* is not a matrix"),
    ],
)
def test_what_muon_cannot_do_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        muon_for("quickstart", keys)


@pytest.mark.parametrize(
    ("ranks", "largest", "size"), [(64, 2**27, 8), (64, 2**28 + 1, 2), (4, 1, 4), (8, 2**31, 1), (1, 1, 1)]
)
def test_a_team_divides_the_stage_and_its_batch_fits(ranks, largest, size):
    assert team_size(Layout(ranks, 1, 1, dp=ranks, partitioned=True), largest) == size
