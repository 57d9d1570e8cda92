"""Adapters that PEFT makes, and checkpoints of LoRA that are written without compiling."""

from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from mindtrain.checkpoint.identity import fingerprint, share_of_total, total_of
from mindtrain.checkpoint.manifest import BaseRecord, Manifest, Progress
from mindtrain.checkpoint.saving import Slice, save_rank
from mindtrain.checkpoint.sources import left_in_base, specs_of
from mindtrain.parallel.slices import whole
from mindtrain.training.run_record import model_record

IDS = torch.tensor([[5, 9, 200, 3, 77, 259, 14, 1]])
FROM_FOLDER = {"pet_config.adapter_dir": "adapter"}


def peft_adapter(model, folder="adapter", **options):
    """Everything that PEFT would train is moved off its start, where it would change nothing."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options)).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder)
    return adapted


def load_model(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["unexpected_keys"] and set(report["missing_keys"]) <= {"score.weight"}
    return model


def assert_same_logits(model, expected, ids=IDS, tolerance=1e-4):
    with torch.no_grad():
        np.testing.assert_allclose(model(input_ids=ids).logits, expected(input_ids=ids).logits, atol=tolerance)


def saved_untrained(job, folder="saved"):
    """Return a checkpoint of the job's starting weights."""
    base = left_in_base(job.meta_model)
    values = {name: job.weights.read(name, whole(spec.shape)) for name, spec in specs_of(job.meta_model).items()}
    total = total_of(share_of_total(name, values[name]) for name in base)
    header = Manifest(
        run="test",
        saved_at=0,
        progress=Progress(step=1, passes=0, row=0, seed=0, global_batch=1, dataset="", scalars={}),
        model=model_record(job, None),
        base=BaseRecord(origin=job.weights.origin, fingerprint=fingerprint(job.weights, base), total=total),
        tensors={},
    )
    slices = {
        name: Slice(each.shape, whole(each.shape), each.copy) for name, each in values.items() if name not in base
    }
    save_rank(Path(folder), header, slices, 0, 1)
    return Path(folder)
