"""The MindSpore releases that work. Rehearsal relies on the inside of its Ascend plugin, which each release changes."""

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

from mindtrain.errors import MindtrainError

MINDSPORE = "2.9"
CANN_ACCEPTED = ("8.2", "8.3", "8.5", "9.0")
"""The releases of CANN that MindSpore's own check accepts."""
CANN = "9.0"
"""The release that MindSpore's own operators are built with."""


def check_mindspore() -> None:
    """Raise one clear error for a missing or unsupported MindSpore, without importing it."""
    advice = f"mindtrain needs MindSpore {MINDSPORE}.x: pip install 'mindspore~={MINDSPORE}.0'"
    if not (found := _versions_found()):
        raise MindtrainError(f"MindSpore is not installed; {advice}")
    for version in found:
        if version.split(".")[:2] != MINDSPORE.split("."):
            raise MindtrainError(f"MindSpore {version} is installed, but {advice}")


def _versions_found() -> list[str]:
    """Ask the package as well as pip: a toolkit's own build may be on PYTHONPATH, or under another name."""
    if module := sys.modules.get("mindspore"):
        return [getattr(module, "__version__", "of an unknown version")]
    spec = importlib.util.find_spec("mindspore")
    if not spec or not spec.origin:
        return []
    files = [file for file in (Path(spec.origin).with_name("version.py"), Path(spec.origin)) if file.is_file()]
    stated = [
        version for file in files for version in re.findall(r"__version__ = ['\"](.+?)['\"]", file.read_text("utf-8"))
    ]
    installed = [distribution.version for distribution in importlib.metadata.distributions(name="mindspore")]
    return [*stated[:1], *installed[:1]] or ["of an unknown version"]
