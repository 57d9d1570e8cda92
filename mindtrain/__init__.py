"""Train large models on Ascend NPUs with MindSpore, and prove the job on a laptop first.

The names in `__all__` are the Python API. They load on first use, so importing the package is instant.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Cluster images often have an older Python, on which the next import would end in a puzzling traceback.
if not (3, 10) <= sys.version_info[:2] <= (3, 12):
    sys.exit(
        f"error: this is Python {sys.version_info[0]}.{sys.version_info[1]}, but mindtrain needs 3.10, 3.11 or 3.12."
    )

importlib.import_module("mindtrain.time_outs").raise_time_outs()

__all__ = ["InputError", "MindtrainError", "load_recipe", "register", "register_with_mindformers", "train"]

if TYPE_CHECKING:
    from mindtrain.api import InputError, MindtrainError, load_recipe, register, register_with_mindformers, train


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mindtrain' has no attribute '{name}'")
    return getattr(importlib.import_module("mindtrain.api"), name)


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
