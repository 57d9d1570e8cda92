"""Converting the settings of a tokenizer that transformers 5 saved, so that both versions 4 and 5 can load it.

Version 5 leaves out of tokenizer_config.json what tokenizer.json already says, such as whether a text starts with BOS.
In version 4, a family's class would fill those gaps with its own defaults. So the converted settings name the generic
class, which uses tokenizer.json as it is.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindtrain.errors import InputError

SETTINGS_FILE = "tokenizer_config.json"
_USUAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ONLY_IN_VERSION_5 = ("backend", "is_local", "local_files_only", "model_specific_special_tokens")


def restate_in_place(folder: Path) -> None:
    """Rewrite the settings in a folder of our own, such as an export, if they are transformers 5's."""
    if settings := _restated(folder):
        _write(folder, settings)


@contextmanager
def loadable(folder: Path) -> Iterator[Path]:
    """Yield a folder that transformers 4 can load.

    If version 5 saved `folder`, that is a temporary one, with converted settings and links to the other files.
    """
    if not (settings := _restated(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="tokenizer") as name:
        for entry in folder.iterdir():
            if entry.name != SETTINGS_FILE:
                Path(name, entry.name).symlink_to(entry.resolve())
        _write(Path(name), settings)
        yield Path(name)


def _write(folder: Path, settings: dict[str, Any]) -> None:
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _restated(folder: Path) -> dict[str, Any] | None:
    try:
        saved = json.loads((folder / SETTINGS_FILE).read_bytes())
        extra, is_generic = saved.get("extra_special_tokens"), saved.get("tokenizer_class") == "TokenizersBackend"
    except (OSError, ValueError, AttributeError):
        return None  # transformers does without the file, or says what is wrong with it.
    is_fast = is_generic or saved.get("backend") == "tokenizers"
    if not is_fast and not isinstance(extra, list):
        return None
    settings = {key: value for key, value in saved.items() if key not in _ONLY_IN_VERSION_5}
    # In version 4, the list has another name, and this name is for tokens that have roles, such as `image_token`.
    if isinstance(extra, list):
        settings["additional_special_tokens"] = extra or saved.get("additional_special_tokens") or []
    if not isinstance(extra, dict):
        roles = (key for key in saved if key.endswith("_token") and key not in _USUAL_ROLES)
        named = {role: saved[role] for role in roles if isinstance(saved[role], str)}
        settings["extra_special_tokens"] = (saved.get("model_specific_special_tokens") or {}) | named
    if is_fast and not saved.get("auto_map") and (folder / "tokenizer.json").is_file():
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        # The generic class overwrites the file's value with this key's.
        settings["add_prefix_space"] = _adds_prefix_space(folder / "tokenizer.json")
    return settings


def _adds_prefix_space(path: Path) -> bool:
    try:
        return bool((json.loads(path.read_bytes()).get("pre_tokenizer") or {}).get("add_prefix_space"))
    except (OSError, ValueError, AttributeError):
        raise InputError(f"{path.name} is damaged or is not a tokenizer.") from None
