"""Finding a model's files. `pretrained_model_dir` is a folder or a hub name, and callers get a folder for either."""

import re
from pathlib import Path
from typing import Any

from mindtrain.errors import MissingInput

ADAPTER_FILE = "adapter_config.json"
# *.bin and *.pt files are pickles, so they are never downloaded. Code is downloaded only if the recipe trusts it.
CONFIG_FILES = ("config.json", "generation_config.json", ADAPTER_FILE)
TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", ADAPTER_FILE)
CODE_FILES = ("*.py",)
_MINDFORMERS_NAME = re.compile(
    r"(mindspore/)?(pangualpha|(code|m)?llama|bloom|(chat)?glm|qwen|deepseek|mi[sx]tral|baichuan|internlm|yi|gpt)"
    r"[\d.]*_[\w.]+|pangualpha"
)
"""MindFormers downloads these, such as llama2_7b, from a store of its own. On the hub they may be anyone's."""


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form of a hub name, and is not more likely a mistyped path."""
    is_local = Path(name.split("/")[0]).exists() or name.endswith((".ckpt", ".safetensors"))
    if is_local or _MINDFORMERS_NAME.fullmatch(name):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII))


def model_folder(name: str, files: tuple[str, ...], key: str = "pretrained_model_dir") -> Path:
    """Return the folder `name`, or download just `files` of the hub model of that name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if _MINDFORMERS_NAME.fullmatch(name):
        instead = "load_checkpoint" if key.endswith("checkpoint_name_or_path") else key
        raise MissingInput(
            f"{key}: there is no folder '{name}', and the models that MindFormers downloads under such names are not "
            f"fetched here. Give the model's files, or its hub name as OWNER/NAME, with --{instead}."
            + " To start at random, set this key to ''."
            * (key != "pretrained_model_dir")
        )
    if not is_hub_name(name):
        raise MissingInput(f"{key}: there is no folder '{name}'.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """A job asks for a model's files many times, and those in the cache are not worth a progress bar."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), ignore_patterns=["*/*"], tqdm_class=LateBar))
    except (OSError, ValueError) as error:
        reason = type(error).__name__
        raise MissingInput(f"{key}: '{name}' is not a folder, and the hub did not supply it ({reason}).") from None
