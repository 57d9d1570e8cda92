"""The key by which a job's launchers know each other: a secret, or else a digest of what they were all given."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from mindtrain.config.sections import Recipe

SECRET_VARIABLE = "MINDTRAIN_JOB_SECRET"
# ModelArts and Slurm give every node of a job the same value.
_JOB_NAMES = ("MA_VJ_NAME", "SLURM_JOB_ID")
# Nodes on which these differed would not be training one model.
_SHARED_KEYS = {
    *("run_mode", "seed", "model", "pretrained_model_dir", "task", "optimizer", "lr_schedule"),
    *("train_dataset", "eval_dataset", "runner_config", "parallel_config"),
}


def shared_settings(recipe: Recipe) -> bytes:
    return json.dumps(_without_folders(recipe.model_dump(mode="json", include=_SHARED_KEYS)), sort_keys=True).encode()


def shared_script(script: str, *arguments: str) -> bytes:
    return Path(script).read_bytes() + json.dumps(_without_folders(list(arguments))).encode()


def _without_folders(value: Any) -> Any:
    """Keep only the last part of a path, because nodes may mount the same files in different places."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) else value


def job_key(shared: bytes) -> bytes:
    """`shared` is what every node runs: the `shared_settings` of a recipe, or the `shared_script` of the user's own."""
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
    names = [os.fsencode(os.environ.get(name, "")) for name in _JOB_NAMES]
    # A slow hash makes it costly to try guesses against a message that was overheard.
    return hashlib.scrypt(secret or b"\0".join([*names, shared]), salt=b"mindtrain launch", n=1 << 14, r=8, p=1)
