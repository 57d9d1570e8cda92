"""What this process may use on the machine that runs it: its cores, the user's cache folder, and a compiler."""

import os
import shutil
from pathlib import Path

from mindtrain.errors import MindtrainError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "mindtrain"


def cxx_compiler() -> str:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    compiler = next(filter(None, map(shutil.which, candidates)), None)
    if compiler is None:
        raise MindtrainError(
            f"Rehearsal needs a C++ compiler to build its stand-in for CANN, and found no {' or '.join(candidates)}. "
            "Install one (apt install g++), or set CXX."
        )
    return compiler
