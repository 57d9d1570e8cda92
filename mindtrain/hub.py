"""Finding a model's files. `pretrained_model_dir` is a folder or a hub name, and callers get a folder for either."""

import re
from pathlib import Path

from mindtrain.errors import MissingInput

ADAPTER_FILE = "adapter_config.json"
# *.bin and *.pt files are pickles, so they are never downloaded. Code is downloaded only if the recipe trusts it.
CONFIG_FILES = ("config.json", "generation_config.json", ADAPTER_FILE)
TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", ADAPTER_FILE)
CODE_FILES = ("*.py",)


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form of a hub name, and is not more likely a mistyped path."""
    is_local = Path(name.split("/")[0]).exists() or name.endswith((".ckpt", ".safetensors"))
    return not is_local and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII))


def model_folder(name: str, files: tuple[str, ...], key: str = "pretrained_model_dir") -> Path:
    """Return the folder `name`, or download just `files` of the hub model of that name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not is_hub_name(name):
        raise MissingInput(f"{key}: there is no folder '{name}'.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = type(error).__name__
        raise MissingInput(f"{key}: '{name}' is not a folder, and the hub did not supply it ({reason}).") from None
