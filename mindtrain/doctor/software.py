"""Python, the libraries, MindSpore and the C++ compiler."""

import importlib.metadata
import platform
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mindtrain import __version__
from mindtrain.doctor import child
from mindtrain.doctor.findings import Finding
from mindtrain.errors import MindtrainError
from mindtrain.machine import cxx_compiler
from mindtrain.versions import MINDSPORE, check_mindspore

_NEEDED = (
    "mindformers",
    "numpy",
    "scipy",
    "transformers",
    "tokenizers",
    "datasets",
    "pyarrow",
    "safetensors",
    "huggingface-hub",
    "pydantic",
    "protobuf",
    "psutil",
)
_REINSTALL = f"Run `pip check`, then `pip install --force-reinstall 'mindspore~={MINDSPORE}.0'`."
# Each key is a phrase of the failure, in lower case.
_CAUSES = {
    "static tls block": "Put the library that it names in LD_PRELOAD, so that it is loaded first.",
    "glibcxx_": "The libstdc++ in use is too old. Put a newer one first in LD_LIBRARY_PATH.",
    "cannot open shared object": "Install the library that it names, or add its folder to LD_LIBRARY_PATH.",
    "compiled using numpy 1": "MindSpore is built for NumPy 1. Run `pip install 'numpy<2'`.",
    "numpy.dtype size changed": "MindSpore is built for NumPy 1. Run `pip install 'numpy<2'`.",
    "no module named": "Install the module that it names. `pip check` lists what is missing.",
    "illegal instruction": "This build needs instructions that the processor lacks. Install a build for this machine.",
    "signal 9 ": "The system may have run out of memory. Check `dmesg`, and the container's limit.",
}
_HANG = (
    "A slow disk can cause this, and --time_limit waits longer. If CANN is set up, try a shell without it: "
    "if that works, the driver or a card is stuck."
)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"mindtrain": __version__, "python": platform.python_version()}
    for name in ("mindspore", *_NEEDED, "esdk-obs-python"):
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        found[name] = installed.version if installed else None
    return found


def check_python() -> Finding:
    """Importing the package has already refused an unsupported version."""
    found = f"{platform.python_version()} at {sys.executable}, on {platform.platform()}"
    if platform.system() == "Linux":
        return Finding("Python", "ok", found)
    return Finding("Python", "warning", found, "Rehearsal, virtual cards and NPUs need Linux. Use a container.")


def check_libraries(installed: dict[str, str | None]) -> Finding:
    if missing := [name for name in _NEEDED if not installed[name]]:
        advice = "Install mindtrain again with pip, which brings the versions that it needs."
        return Finding("Libraries", "error", f"Not installed: {', '.join(missing)}.", advice)
    return Finding("Libraries", "ok", "The main ones are installed.")


def check_import(seconds: float) -> tuple[Finding, int | None]:
    """Also return how many NPUs MindSpore sees, or None if it does not work."""
    try:
        check_mindspore()
    except MindtrainError as error:
        return Finding("MindSpore", "error", str(error)), None
    outcome = child.run([sys.executable, "-m", "mindtrain.doctor.mindspore_probe"], seconds)
    facts = outcome.records
    if "cards" in facts and not outcome.failure:
        return Finding("MindSpore", "ok", f"{facts['version']} in {facts['folder']}"), facts["cards"]
    said = f"{outcome.failure} {outcome.output}".lower()
    step, advice = "`import mindspore`", _REINSTALL
    if "version" in facts:
        step = "Closing MindSpore" if "cards" in facts else "Counting the NPUs"
        advice = "MindSpore imports, so see what is said of CANN, the driver and the cards."
    advice = _HANG if outcome.timed_out else next((cure for cause, cure in _CAUSES.items() if cause in said), advice)
    found = f"{step} {outcome.failure or 'ended the process'}."
    return Finding("MindSpore", "error", found, advice, _innermost_last(outcome.output)), None


def _innermost_last(output: str) -> tuple[str, ...]:
    """The stack of a hang starts with the line that hung, which would be cut off."""
    before, _, stack = output.partition("(most recent call first):")
    frames = [line for line in reversed(stack.splitlines()) if "<frozen " not in line]
    return child.last_lines("\n".join([before, *frames]))


def check_compiler(seconds: float) -> Finding:
    try:
        compiler = str(Path(cxx_compiler()).absolute())
    except MindtrainError as error:
        return Finding("C++ compiler", "warning", str(error), "Training needs none.")
    with TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cc")).write_text("#include <cstddef>\nstd::byte since_cxx17;\n")
        outcome = child.run([compiler, "-std=c++17", "-fsyntax-only", str(source)], seconds)
    if not outcome.failure:
        return Finding("C++ compiler", "ok", compiler)
    advice = "Rehearsal and virtual cards need C++17. Install a newer g++, or set CXX."
    return Finding("C++ compiler", "warning", f"{compiler} {outcome.failure}.", advice, outcome.last_lines)
