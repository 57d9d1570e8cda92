"""`optimizer.param_groups`: which weights a group has, what is refused, and training against PyTorch's groups."""

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import random_samples, ready_job, relative_error, small_recipe, torch_loss, torch_model
from peft_helpers import FROM_FOLDER, peft_adapter
from stand_in import StandIn, monitors

import mindtrain
from mindtrain.cli import main
from mindtrain.config.param_groups import move_grouped_schedule
from mindtrain.errors import InputError, Problems
from mindtrain.layers.weights import stored_specs

GROUPS, SAMPLES = "optimizer.param_groups", random_samples([9, 16, 5, 12, 14, 7])
TIED = {"model.model_config.tie_word_embeddings": True}


def members(groups, keys=None):
    """Return each group's weights, by the names that checkpoints give them."""
    model = ready_job(small_recipe(".", SAMPLES, (keys or {}) | {GROUPS: groups})).meta_model
    found = [set() for _ in groups]
    for weight in model.get_parameters():
        if weight.spec.param_group is not None:
            found[weight.spec.param_group] |= {name.removeprefix("layers.0.") for name in stored_specs(weight)}
    return found


@pytest.mark.parametrize(
    ("keys", "patterns", "expected"),
    [
        ({}, ["k_proj", r"^model\.norm"], {"attention.k", "norm.weight"}),
        ({}, "(gate|up)_proj", {"mlp.gate_up"}),
        (TIED, "lm_head", {"embedding.weight"}),
        ({"pet_config.target_modules": "q_proj,up_proj"}, "lora_B", {"attention.q.lora_b", "mlp.up.lora_b"}),
        ({"pet_config.target_modules": "q_proj,up_proj"}, "up_proj", {"mlp.up.lora_a", "mlp.up.lora_b"}),
        ({"freeze": "q_proj"}, "self_attn", {"attention.k", "attention.v", "attention.out"}),
    ],
)
def test_a_group_has_the_trained_weights_that_it_names(keys, patterns, expected):
    assert members([{"params": patterns}], keys) == [expected]


def test_q_k_and_v_are_held_apart_only_where_a_group_parts_them():
    keys = {"model.model_config.num_hidden_layers": 2, GROUPS: [{"params": r"0\.self_attn\.k|1\.self_attn"}]}
    layers = ready_job(small_recipe(".", SAMPLES, keys)).meta_model.backbone.layers
    assert [layer.attention.qkv.weight_names for layer in layers] == [("q", "k", "v"), ("q_k_v",)]


@pytest.mark.parametrize(
    ("groups", "keys", "message"),
    [
        ([{"params": "q_prog"}], {}, r"0.params: 'q_prog' is found in no weight's name. Did you mean 'q_proj'"),
        ([{"params": ["mlp", "q_proj"]}], {"freeze": "q_proj"}, "'q_proj' is found only in weights that do not train"),
        ([{"params": "up_proj"}], {}, r"0.params: it matches .*up_proj.weight but not .*gate_proj.weight"),
        ([{"params": "mlp"}, {"params": "down"}], {}, r"groups.1: it has .*down_proj.weight, which group 0 has"),
        ([{"params": "lm_head"}, {"params": "embed"}], TIED, r"groups.1: .* \(tied to lm_head.weight\)"),
        ([{"params": "("}], {}, r"0.params.0: '\(' is not a regular expression"),
        ([{"lr_scale": 2}], {}, "groups.0: give its weights"),
        ([{"params": "mlp", "lr_scale": 2, "lr": 1}], {}, "lr_scale and learning_rate each set its rate"),
        ([{"params": "mlp", "lr_scale": -1}], {}, "0.lr_scale: should be greater than or equal to 0"),
        ([{"params": "mlp", "use_muon": True}], {}, "0.use_muon: unknown key"),
        ([{"params": "mlp", "lr_schedule": {"type": "cosine"}}], {}, "groups.0.lr_schedule.learning_rate: this key is"),
        ([{"params": "mlp", "lr": 1}], {"lr_schedule.learning_rate": 0}, "0.learning_rate: lr_schedule has no"),
        ([{"mindformers_params": ["linear_z"]}], {}, "'linear_z' matches no weight that trains"),
    ],
)
def test_a_faulty_group_is_refused_before_compiling(groups, keys, message):
    with pytest.raises(InputError, match=message):
        members(groups, keys)


def test_mindformers_grouped_schedule_goes_by_its_names_and_the_first_group_wins():
    default, own = {"type": "linear", "learning_rate": 0.1}, {"type": "cosine", "learning_rate": 0.2}
    patterns = [["embedding*", "linear_qkv", "absent"], ["*attention*"]]
    values = {"grouped_lr_schedule": {"default": default, "grouped": [own | {"params": each} for each in patterns]}}
    move_grouped_schedule(values, Problems())
    groups = values["optimizer"]["param_groups"]
    assert values["lr_schedule"] == default and [group["lr_schedule"] for group in groups] == [own, own]
    assert members(groups) == [{"embedding.weight", "attention.q", "attention.k", "attention.v"}, {"attention.out"}]


def test_a_resume_keeps_its_groups_and_notices_a_change(monkeypatch, capsys):
    stand_in, group = StandIn(monkeypatch), f"--{GROUPS}=[{{params: k_proj, lr_scale: 2}}]"
    assert stand_in.run(monitors((1, 1)), group, steps=1) == 0
    resume = monitors((1, 1)), group, "--resume_training=True"
    assert stand_in.run(*resume, f"--{GROUPS}.0.lr_scale=3", steps=2) == 2
    assert f"{GROUPS}: it was [{{'params': ['k_proj'], 'lr_scale': 2.0}}], and is now" in capsys.readouterr().err
    assert stand_in.run(*resume, steps=2) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_plus_with_a_peak_rate_and_a_schedule_matches_pytorchs_groups():
    expected = peft_adapter(torch_model("qwen3", "model", num_hidden_layers=1), target_modules="all-linear")
    groups = [
        {"params": "lora_B", "lr_scale": 16},
        {"params": r"attn.*lora_A", "learning_rate": 0.004, "weight_decay": 2},
        {"params": r"down.*lora_A", "lr_schedule": {"type": "constant", "learning_rate": 0.005}, "weight_decay": 0},
    ]
    keys = {
        "optimizer": {"eps": 1e-6, "weight_decay": 0.5, "param_groups": groups},
        "lr_schedule": {"type": "linear", "learning_rate": 0.001},
        "runner_config.batch_size": 2,
    }
    output = mindtrain.train(small_recipe(".", SAMPLES, keys | FROM_FOLDER))
    assert main(["export", str(output), "ours", "--adapter"]) == 0

    def weights(*words):
        return [weight for name, weight in expected.named_parameters() if any(word in name for word in words)]

    theirs = [
        {"params": weights("lora_B"), "lr": 0.016},
        {"params": weights(*(f"{name}_proj.lora_A" for name in "qkvo")), "lr": 0.004, "weight_decay": 2},
        {"params": weights("down_proj.lora_A"), "lr": 0.005, "weight_decay": 0},
        {"params": weights("gate_proj.lora_A", "up_proj.lora_A")},
    ]
    optimizer = torch.optim.AdamW(theirs, 0.001, eps=1e-6, weight_decay=0.5)
    falling, level = (lambda step: 1 - step / 3), (lambda _: 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [falling, falling, level, falling])
    for rows in np.reshape(SAMPLES, (3, 2)):
        optimizer.zero_grad()
        torch_loss(expected, rows).backward()
        optimizer.step()
        schedule.step()
    expected.save_pretrained("theirs")
    start, ours, theirs = (
        safetensors.torch.load_file(f"{folder}/adapter_model.safetensors") for folder in ("adapter", "ours", "theirs")
    )
    assert max(relative_error(ours[name] - start[name], theirs[name] - start[name]) for name in theirs) < 1e-3
