"""The sizes of the models that the shipped recipes name, for when the hub cannot be reached."""

from typing import Any

from mindtrain.config.files import shipped_recipes
from mindtrain.config.yaml_text import parse_yaml


def shipped_sizes(model: str) -> tuple[str, dict[str, Any]] | None:
    """Return a shipped recipe that names this hub model, with the settings that it has in place of its config.json."""
    for name, path in shipped_recipes().items():
        if f"pretrained_model_dir: {model}" in (text := path.read_text(encoding="utf-8")):
            match parse_yaml(text):
                case {"pretrained_model_dir": named, "model": {"fallback_config": sizes} as section} if named == model:
                    own_type = section.get("model_config", {}).get("type")
                    return name, ({"type": own_type} if own_type else {}) | sizes
    return None
