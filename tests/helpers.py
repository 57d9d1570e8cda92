"""Tiny models from transformers, small recipes, and ways to run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import kill_and_resume
import numpy as np
import torch
import transformers
import yaml

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.config.recipe import load_recipe, parse_recipe, with_overrides
from mindtrain.parallel.device import start_device
from mindtrain.parallel.slices import whole
from mindtrain.training.engine import Engine
from mindtrain.training.job import prepare_job

ROOT = Path(__file__).parent.parent
VOCAB = 260

_SHARED = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    initializer_range=0.1,
)
# Between them, the three use each optional part: biases, a tied head, scaled RoPE, and dense among sparse layers.
FAMILIES = {
    "llama": dict(
        _SHARED,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        rope_scaling=dict(
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=16,
        ),
    ),
    "qwen3": dict(_SHARED, rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)),
    "qwen3_moe": dict(
        _SHARED,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=24,
        norm_topk_prob=True,
        router_aux_loss_coef=0.0,
    ),
}


_ODD = dict(
    _SHARED, vocab_size=VOCAB + 1, hidden_size=36, num_attention_heads=6, intermediate_size=44, pad_token_id=None
)
_EXPERTS = dict(num_experts_per_tok=3, moe_intermediate_size=20)
_GROUPED = dict(
    _EXPERTS, n_routed_experts=12, n_group=4, topk_group=2, first_k_dense_replace=1, routed_scaling_factor=2.5
)
_YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=16, mscale=0.8, mscale_all_dim=0.6)
_LATENT = dict(q_lora_rank=14, kv_lora_rank=10, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=6, head_dim=8)
# At sizes that few things divide. The windows are shorter than the samples.
MORE_FAMILIES = {
    "qwen2": dict(_ODD, use_sliding_window=True, sliding_window=4, max_window_layers=1, tie_word_embeddings=True),
    "qwen2_moe": dict(
        _ODD, **_EXPERTS, num_experts=5, shared_expert_intermediate_size=28, num_hidden_layers=1, head_dim=6
    ),
    "mistral": dict(_ODD, sliding_window=3, num_hidden_layers=1),
    "mixtral": dict(_ODD, sliding_window=5, num_local_experts=5, num_experts_per_tok=2, num_hidden_layers=1),
    "glm": dict(_ODD, head_dim=12, partial_rotary_factor=0.5, num_hidden_layers=1),
    "glm4": dict(_ODD, head_dim=20, num_hidden_layers=1),
    "glm4_moe": dict(_ODD, **_GROUPED, head_dim=12, use_qk_norm=True, attention_bias=True),
    "deepseek_v3": _ODD | _GROUPED | _LATENT | dict(num_key_value_heads=6, n_shared_experts=2, rope_scaling=_YARN),
}
GPT_FAMILIES = {
    "bloom": dict(vocab_size=VOCAB, hidden_size=48, n_layer=2, n_head=6, initializer_range=0.1),
    "gpt2": dict(vocab_size=VOCAB, n_embd=48, n_layer=2, n_head=4, n_positions=256, initializer_range=0.1),
}


def torch_model(family, folder=None, kind=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(FAMILIES | MORE_FAMILIES | GPT_FAMILIES)[family] | changes)
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.state_dict().values():
            if weight.ndim == 1:  # gains and biases start at 1 and 0, which would hide a mix-up
                weight += 0.2 * torch.randn_like(weight)
    if folder:
        model.save_pretrained(folder)
    return model


def torch_loss(model, samples):
    """The mean loss over all targets, with each sample run alone. `labels` are not shifted."""
    total, count = 0, 0
    for sample in samples:
        ids, labels = torch.tensor([sample["input_ids"]]), torch.tensor(sample["labels"][1:])
        total = total + torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def random_samples(lengths, seed=0):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(0, VOCAB, length).tolist() for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in rows]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def small_recipe(folder, records, overrides=None, handlers=()):
    """A CPU recipe over these records. The model is the one saved in `folder`/model, or else a random tiny Llama."""
    folder = Path(folder)
    has_model = (folder / "model").exists()
    loader = {"type": "HFDataLoader", "path": "json", "shuffle": False, "handler": list(handlers)}
    values = {
        "output_dir": str(folder / "output"),
        "pretrained_model_dir": str(folder / "model") if has_model else "",
        "context": {"device_target": "CPU"},
        "model": {
            "model_config": {"seq_length": 16}
            | ({} if has_model else {"type": "llama", **_SHARED, "num_hidden_layers": 1})
        },
        "train_dataset": {"data_loader": loader | {"data_files": write_records(folder / "data.jsonl", records)}},
        "lr_schedule": {"type": "constant", "learning_rate": 1e-3},
    }
    return with_overrides(parse_recipe(values), overrides or {})


def save_recipe(recipe, path="recipe.yaml"):
    Path(path).write_text(yaml.safe_dump(recipe.model_dump(mode="json", by_alias=True)))
    return str(path)


def ready_job(recipe, overrides=None, devices=None):
    job = prepare_job(load_recipe(recipe, overrides) if isinstance(recipe, str) else recipe, devices)
    job.require_everything()
    return job


def cpu_engine(recipe):
    """An engine that also keeps each step's gradients, as `state.optimizer['gradient/NAME']`."""
    job = ready_job(recipe)
    start_device(recipe, job.layout)
    engine = Engine(job, 0, job.kernels(None, verifies=True))
    state = engine.compile(range(job.total_steps))
    state.load_weights(job.weights)
    return engine, state


def values(state, kind=""):
    held = state.optimizer if kind else state.weights
    return {name.removeprefix(kind): tensor.value().copy() for name, tensor in held.items() if name.startswith(kind)}


def as_torch_names(model, tensors):
    renamed = {}
    for name, tensor in tensors.items():
        stored = model.weight_table.stored_as(name)
        stacked = tensor if stored.axes is None else tensor.transpose(np.argsort(stored.axes))
        renamed |= zip(stored.names, stacked.reshape(-1, *stored.unstack(tensor.shape)[1]))
    for name, members in model.weight_table.export().concatenated.items():
        renamed[name] = np.concatenate([renamed.pop(member) for member in members])
    return renamed


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)


def metrics(output_dir):
    return [json.loads(line) for line in (Path(output_dir) / "metrics.jsonl").read_text().splitlines()]


def command(*words, env=None):
    """Run `mindtrain` in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "mindtrain", *map(str, words)], capture_output=True, text=True, env=env, timeout=900
    )


def on_virtual_cards(*words, options=(), env=None):
    """Run Python with these arguments. `options` are the cards'."""
    cards = [sys.executable, "-m", "mindtrain.rehearsal.card", *map(str, options)]
    # Each rank would spend seconds importing PyTorch along with transformers.
    environment = os.environ | (env or {})
    python = [sys.executable, *map(str, words)]
    return subprocess.run([*cards, *python], capture_output=True, text=True, env=environment, timeout=900)


def stored_tensors(folder):
    checkpoint = Checkpoint(Path(folder))
    return {name: checkpoint.read(name, whole(shape)) for name, shape in checkpoint.shapes.items()}


def run_workers(workers, recipe, output):
    """Run under msrun, started as the benchmark that kills such jobs starts it."""
    output = Path(output).resolve()
    exit_code = kill_and_resume.start(Path(recipe).resolve(), output, workers).wait(600)
    assert exit_code == 0, Path(f"{output}.log").read_text()[-3000:]
