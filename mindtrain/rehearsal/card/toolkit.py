"""A stand-in for CANN, so that the Ascend plugin in MindSpore's wheel loads on any machine.

It is one library, built on first use from the driver in `driver/` and a stub for every other symbol. When it is
connected to a server, it acts as a virtual card. Without one it does nothing, which is all that MindSpore's dry run
needs.
"""

import hashlib
import importlib.metadata
import logging
import os
import platform
import subprocess
from pathlib import Path

from filelock import FileLock

from mindtrain.errors import MindtrainError
from mindtrain.machine import cache_folder, cxx_compiler
from mindtrain.rehearsal.card import stubs

logger = logging.getLogger(__name__)

LIBRARY_VARIABLE = "MINDTRAIN_STANDIN"
_LIBRARY, _PRELOADED = "libmindtrain_standin.so", "libmindtrain_host.so"
_SOURCES = Path(__file__).with_name("driver")
_PACKAGE_PARENT = Path(__file__).parents[3]
"""A checkout that is not installed must still be found by the child processes."""
_DRIVER = ("runtime.cc", "aclnn.cc", "aclop.cc", "data_queue.cc", "hccl.cc", "attributes.cc")
_PYTHON_FILES = {
    # MindSpore checks that these two import, and their versions.
    "te/__init__.py": "",
    "te/version.py": "version = '9.0.0'\n",
    "hccl/__init__.py": "",
    "hccl/sys_version.py": "__sys_version__ = '9.0.0'\n",
    "sitecustomize.py": """
import sys, types

# Finding `te`, MindSpore would go on to import operators that need the real one.
sys.modules["mindspore.ops._op_impl._custom_op"] = types.ModuleType("_custom_op")
""",
}


def real_toolkit() -> Path | None:
    """Return the CANN installation that this shell's environment is set up for."""
    home = Path(os.environ.get("ASCEND_HOME_PATH") or "/nonexistent")
    is_real = (home / "lib64" / "libascendcl.so").exists() and not (home / "lib64" / _LIBRARY).exists()
    return home if is_real else None


def compiler_environment() -> dict[str, str]:
    """Return the environment in which a child process can compile for Ascend."""
    if home := real_toolkit():
        logger.warning(f"Using the CANN in {home} instead of the stand-in. Rehearsal with a real CANN is untested.")
        return os.environ | {"PYTHONPATH": _search_path(os.environ.get("PYTHONPATH"), _PACKAGE_PARENT)}
    return standin_environment()


def standin_environment() -> dict[str, str]:
    """Return this process's environment, with the stand-in first on the search paths.

    It must be set before Python starts.
    """
    if platform.system() != "Linux":
        raise MindtrainError("Only MindSpore's Linux wheels contain the Ascend compiler.")
    if platform.machine() != "x86_64":
        logger.warning(f"The stand-in toolkit is untested on {platform.machine()} processors.")
    root = _cached_standin()
    return os.environ | {
        "ASCEND_HOME_PATH": str(root / "latest"),
        "ASCEND_OPP_PATH": str(root / "latest" / "opp"),
        "LD_LIBRARY_PATH": _search_path(root / "latest" / "lib64", os.environ.get("LD_LIBRARY_PATH")),
        "LD_PRELOAD": _search_path(_PRELOADED, os.environ.get("LD_PRELOAD")),  # A path here could not hold a space.
        "PYTHONPATH": _search_path(root / "python", os.environ.get("PYTHONPATH"), _PACKAGE_PARENT),
        LIBRARY_VARIABLE: str(root / "latest" / "lib64" / _LIBRARY),
    }


def _search_path(*entries: Path | str | None) -> str:
    return os.pathsep.join(str(entry) for entry in entries if entry)


def _cached_standin() -> Path:
    cache = cache_folder()
    sources = [Path(__file__), Path(stubs.__file__), *sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    root = cache / f"standin-{importlib.metadata.version('mindspore')}-{platform.machine()}-{digest}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "standin.lock"):
            if not (root / "complete").exists():
                _build(root)
                (root / "complete").touch()
    except OSError as error:
        raise MindtrainError(f"Cannot build the stand-in toolkit in {cache}: {error}. Set XDG_CACHE_HOME.") from None
    return root


def _build(root: Path) -> None:
    compiler = cxx_compiler()
    libraries, symbols = stubs.needs_of_plugins()
    lib64 = root / "latest" / "lib64"  # MindSpore looks for exactly these names.
    for folder in (lib64, root / "latest" / "opp"):
        folder.mkdir(parents=True, exist_ok=True)
    for name, text in _PYTHON_FILES.items():
        (root / "python" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "python" / name).write_text(text)
    (root / "stubs.cc").write_text(stubs.stub_source(symbols))
    # A single translation unit compiles faster.
    (root / "driver.cc").write_text("".join(f'#include "{name}"\n' for name in _DRIVER))
    _compile(compiler, [root / "driver.cc", root / "stubs.cc"], lib64 / _LIBRARY)
    _compile(compiler, [_SOURCES / "host.cc"], lib64 / _PRELOADED)
    for name in libraries:
        if not (lib64 / name).is_symlink():
            (lib64 / name).symlink_to(_LIBRARY)


def _compile(compiler: str, sources: list[Path], library: Path) -> None:
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-w", "-D_GLIBCXX_USE_CXX11_ABI=0", f"-I{_SOURCES}"]
    built = subprocess.run([compiler, *flags, *sources, "-o", library], capture_output=True, text=True)
    if built.returncode:
        raise MindtrainError(f"{compiler} could not build the stand-in toolkit: {built.stderr.strip()[-500:]}")
