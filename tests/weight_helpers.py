"""Saving, loading and comparing weights without compiling a model."""

import json
from pathlib import Path

import mindspore as ms
import numpy as np
import torch
from helpers import as_torch_names, random_samples, ready_job, small_recipe, torch_model

from mindtrain.checkpoint.manifest import Manifest, Progress
from mindtrain.checkpoint.saving import Slice, save_rank
from mindtrain.checkpoint.sources import specs_of
from mindtrain.parallel.slices import as_index, whole
from mindtrain.training.run_record import model_record

SETTINGS = "model.model_config"
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}


def job_for(folder, **overrides):
    return ready_job(small_recipe(folder, random_samples([4]), overrides))


def loaded(job):
    weights = {name: job.weights.read(name, whole(spec.shape)) for name, spec in specs_of(job.meta_model).items()}
    return as_torch_names(job.meta_model, weights)


def assert_same(actual, model):
    expected = {name: weight.detach().float().numpy() for name, weight in model.named_parameters()}
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def mp_region(spec, rank, ranks):
    return tuple(
        (size * rank // ranks, size * (rank + 1) // ranks) if axis == "mp" else (0, size)
        for size, axis in zip(spec.shape, spec.split)
    )


def assert_slices_agree(source, truth, specs, ranks):
    for name, spec in specs.items():
        for region in (mp_region(spec, rank, ranks) for rank in range(ranks)):
            np.testing.assert_array_equal(
                source.read(name, region), truth.read(name, whole(spec.shape))[as_index(region)], name
            )


def save_at_mp(job, folder, ranks, integrate=False):
    progress = Progress(step=1, passes=0, row=0, seed=0, global_batch=1, dataset="", scalars={})
    header = Manifest(run="test", saved_at=0, progress=progress, model=model_record(job, None), tensors={})
    for rank in range(ranks):
        regions = {
            name: mp_region(spec, rank, ranks)
            for name, spec in specs_of(job.meta_model).items()
            if "mp" in spec.split or not rank
        }
        slices = {
            name: Slice(specs_of(job.meta_model)[name].shape, region, job.weights.read(name, region).copy)
            for name, region in regions.items()
        }
        assert save_rank(folder, header, slices, rank, ranks, integrate) == (rank == ranks - 1)
    return folder


def counting_model(family, folder):
    model, start = torch_model(family), 0
    for weight in model.parameters():
        weight.data = torch.arange(start, start := start + weight.numel(), dtype=torch.float32).reshape(weight.shape)
    model.save_pretrained(folder)
    return model


def save_ckpt(tensors, path, **options):
    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor(tensor)} for name, tensor in tensors.items()], str(path), **options
    )


def edit_config(*removed, **changes):
    path = Path("model/config.json")
    published = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in published.items() if key not in removed}))
