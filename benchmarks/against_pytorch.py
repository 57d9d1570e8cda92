"""Trains the same small models on this CPU with mindtrain and with PyTorch and transformers, and compares speeds.

    python benchmarks/against_pytorch.py [llama] [qwen3_moe]

Both use float32, AdamW and every core, on 8 rows of 256 tokens. Each side runs in a process of its own, in turns,
and the figure is the median step after the first ten: MindSpore's CPU kernels run slowly for their first few calls.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SHARED = dict(vocab_size=8192, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=4)
SHARED |= dict(head_dim=64, intermediate_size=768, tie_word_embeddings=False)
MODELS = {"llama": SHARED, "qwen3_moe": SHARED | dict(num_experts=16, num_experts_per_tok=2, moe_intermediate_size=192)}
ROWS, LENGTH, STEPS, WARM_UP, ROUNDS = 8, 256, 20, 10, 2
IDS = np.random.default_rng(0).integers(0, SHARED["vocab_size"], (STEPS, ROWS, LENGTH + 1))


def with_mindtrain(family: str) -> list[float]:
    from mindtrain.config.recipe import parse_recipe
    from mindtrain.runner import run

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "rows.jsonl"
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.reshape(-1, LENGTH + 1).tolist()))
        recipe = {
            "output_dir": folder,
            "context": {"device_target": "CPU"},
            "model": {"model_config": {"type": family, "seq_length": LENGTH, **MODELS[family]}},
            "train_dataset": {"data_loader": {"type": "HFDataLoader", "path": "json", "data_files": str(data)}},
            "runner_config": {"batch_size": ROWS},
            "lr_schedule": {"type": "constant", "learning_rate": 1e-4},
        }
        run(parse_recipe(recipe))
        return [json.loads(line)["step_seconds"] for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def with_pytorch(family: str) -> list[float]:
    import torch
    import transformers

    balance = {"output_router_logits": True} if family == "qwen3_moe" else {}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **MODELS[family], **balance)
    )
    optimizer, seconds = torch.optim.AdamW(model.train().parameters(), 1e-4), []
    for ids in torch.tensor(IDS[:, :, :LENGTH]):
        started = time.perf_counter()
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    return seconds


SIDES = {"mindtrain": with_mindtrain, "pytorch": with_pytorch}


def main(families: list[str]) -> None:
    for family in families or MODELS:
        seconds: dict[str, list[float]] = {side: [] for side in SIDES}
        for side in list(SIDES) * ROUNDS:
            ran = subprocess.run(
                [sys.executable, __file__, side, family],
                stdout=subprocess.PIPE,
                check=True,
                env=os.environ | {"GLOG_v": "3"},
            )
            seconds[side] += json.loads(ran.stdout.splitlines()[-1])[WARM_UP:]
        ours, theirs = (ROWS * LENGTH / statistics.median(seconds[side]) for side in SIDES)
        print(
            f"{family:<10} mindtrain {ours:,.0f} tokens/s, PyTorch {theirs:,.0f}: ratio {ours / theirs:.2f}", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in SIDES:
        print(json.dumps(SIDES[sys.argv[1]](sys.argv[2])))
    else:
        main(sys.argv[1:])
