"""Fine-tunes the real SmolLM2-135M on a virtual card, and compares it with PyTorch's mixed precision on the same rows.

    python benchmarks/virtual_smollm2.py

The first four losses must agree to 3%, and transformers must load the export. Float32 is no reference after the first
step, because bfloat16 hides a small update.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from mindtrain.config.recipe import load_recipe
from mindtrain.training.feed import Feed
from mindtrain.training.job import TRAIN, prepare_job

RECIPE, STEPS, TOLERANCE = "llama/finetune_smollm2_135m", 4, 0.03
FUSED = ("FlashAttentionVarLenScore", "RmsNorm", "RotaryPositionEmbedding", "SwiGlu", "ApplyAdamWV2")


class QuickProducts(TorchDispatchMode):
    """A bfloat16 product sums in float32 and rounds once. PyTorch's own is very slow on most processors."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten.mm.default and arguments[0].dtype == torch.bfloat16:
            return operator(*(matrix.float() for matrix in arguments)).bfloat16()
        return operator(*arguments, **keywords or {})


def loss_of(model: torch.nn.Module, batch) -> torch.Tensor:
    """Each packed sample is run alone. The batch's labels are shifted already."""
    total = 0
    for ids, labels, positions in zip(batch.input_ids, batch.labels, batch.position_ids):
        starts = np.flatnonzero(positions == 0)[1:]
        for own_ids, own_labels in zip(np.split(ids, starts), np.split(labels, starts)):
            if (own_labels != -100).any():
                with torch.autocast("cpu", torch.bfloat16):
                    logits = model(torch.tensor(own_ids[None]).long()).logits[0]
                total += torch.nn.functional.cross_entropy(
                    logits.float(), torch.tensor(own_labels).long(), reduction="sum"
                )
    return total / int((batch.labels != -100).sum())


def main() -> int:
    mindtrain = [sys.executable, "-m", "mindtrain"]
    cards = [sys.executable, "-m", "mindtrain.rehearsal.card", "--trace=trace.txt"]
    recipe = ["--config", RECIPE, "--device_target=Ascend", "--output_dir=out"]
    subprocess.run([*cards, *mindtrain, "run", "--virtual", *recipe], stdout=subprocess.DEVNULL, check=True)
    subprocess.run([*mindtrain, "export", "out", "exported"], stdout=subprocess.DEVNULL, check=True)
    ours = [json.loads(line)["loss"] for line in Path("out/metrics.jsonl").read_text().splitlines()]
    launched = dict(re.findall(r"aclnn(\w+)\((\w+)", Path("trace.txt").read_text()))
    print("Fused kernels:", ", ".join(f"{name} in {launched[name]}" for name in FUSED))

    job = prepare_job(load_recipe(RECIPE), 1)
    feed = Feed(job.datasets[TRAIN], job.samplers[TRAIN], job.layout, 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.recipe.pretrained_model_dir, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(job.rates()[0]), weight_decay=0)
    differences = []
    for step in range(STEPS):
        loss = loss_of(model, feed.columns(step))
        differences.append(ours[step] / loss.item() - 1)
        print(
            f"Step {step + 1}: {ours[step]:.4f} against PyTorch's {loss.item():.4f}, {differences[-1]:+.1%}", flush=True
        )
        if step < STEPS - 1:
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    with torch.no_grad():
        exported = loss_of(transformers.AutoModelForCausalLM.from_pretrained("exported"), feed.columns(0)).item()
    print(f"In transformers, the export's loss on the first rows is {exported:.4f}.")
    return int(not (np.max(np.abs(differences)) < TOLERANCE and exported < ours[0]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, QuickProducts():
        os.chdir(folder)
        sys.exit(main())
