"""A stand-in for CANN, so that the Ascend plugin in MindSpore's wheel loads on any machine.

The plugin is linked against CANN's libraries, but MindSpore's dry run never needs them to do
anything. The stand-in is one library that defines every symbol as a function that does nothing.
"""

import hashlib
import importlib.metadata
import importlib.util
import logging
import mmap
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from mindtrain.errors import MindtrainError

logger = logging.getLogger(__name__)

LIBRARY_VARIABLE = "MINDTRAIN_STANDIN"
_LIBRARY = "libmindtrain_standin.so"
_PLUGINS = (
    "libmindspore_ascend.so.2",
    "libmindspore_ops_ascend.so",
    "ascend/libhccl_plugin.so",
    "ascend/libmindspore_ascend_res_manager.so",
    "ascend/libmindspore_graph_ir.so",
)
_LOADED_BY_NAME = ("libacl_op_compiler.so", "libacl_tdt_channel.so", "libopapi.so")

_HEADER = """
#include <cstring>
#include <memory>
#include <string>
// Returned through a hidden pointer, like the real classes, whose inline destructors expect null members.
template <int Words> struct Blank { void *member[Words] = {}; ~Blank() {} };
static char any_handle[4096];
using Setter = void (*)(void *, const std::string &);
extern "C" void set_context_string(std::shared_ptr<void> (*context)(), Setter setter, const char *text) {
  setter(context().get(), text);
}
"""
# A thread calls this in a loop. The dry run's own version returns at once, which keeps a whole core busy.
_PATIENT_WAIT = """
#include <unistd.h>
int await_report(int) asm("_ZN9mindspore6device6ascend27SimuFuncIaclrtProcessReportIiEET_i");
int await_report(int) { usleep(20000); return 0; }
"""
# Symbols whose callers use the result. The first match gives (return type, returned value); the rest return 0.
_RESULTS = {
    r"acl(op)?Create": ("void *", "any_handle"),
    r"aclrtGetSocName|_ZNK2ge12AscendString9GetString": ("const char *", '""'),
    r"_ZN2ge8OperatorC[12]": ("void *", "memset(self, 0, 24)"),
    r"_ZN2ge\d+(AscendString|Shape|Tensor|TensorDesc)C[12]": ("void *", "memset(self, 0, 16)"),
    r"_ZN2ge8Operator(7SetAttr|8SetInput)": ("void *", "self"),
    r"_ZNK2ge8Operator(7GetName|9GetOpType)Ev": ("std::string", "{}"),
    r"_ZNK2ge(10TensorDesc8GetShape|6Tensor13GetTensorDesc)": ("Blank<2>", "{}"),
    r"_ZN2ge15OperatorFactory14CreateOperator|_ZNK2ge5Shape7GetDims": ("Blank<3>", "{}"),
}
_PYTHON_FILES = {
    # MindSpore checks that these two import, and their versions.
    "te/__init__.py": "",
    "te/version.py": "version = '9.0.0'\n",
    "hccl/__init__.py": "",
    "hccl/sys_version.py": "__sys_version__ = '9.0.0'\n",
    "sitecustomize.py": """
import ctypes, os, sys, types

# Finding `te`, MindSpore would go on to import operators that need the real one.
sys.modules["mindspore.ops._op_impl._custom_op"] = types.ModuleType("_custom_op")
# Only a library that is loaded first, and globally, can replace a function of the plugin's own.
ctypes.CDLL(os.path.join(os.path.dirname(__file__), "patient_wait.so"), ctypes.RTLD_GLOBAL)
""",
}


def real_toolkit() -> Path | None:
    """Return the CANN installation that this shell's environment is set up for."""
    home = Path(os.environ.get("ASCEND_HOME_PATH") or "/nonexistent")
    is_real = (home / "lib64" / "libascendcl.so").exists() and not (home / "lib64" / _LIBRARY).exists()
    return home if is_real else None


def compiler_environment() -> dict[str, str]:
    """Return the environment in which a child process can compile for Ascend. It must be set before Python starts."""
    if home := real_toolkit():
        logger.warning(f"Using the CANN in {home} instead of the stand-in. Rehearsal with a real CANN is untested.")
        return dict(os.environ)
    if platform.system() != "Linux":
        raise MindtrainError("Only MindSpore's Linux wheels contain the Ascend compiler.")
    if platform.machine() != "x86_64":
        logger.warning(f"The stand-in toolkit is untested on {platform.machine()} processors.")
    root = _cached_standin()

    def first_in(variable: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return os.environ | {
        "ASCEND_HOME_PATH": str(root / "latest"),
        "ASCEND_OPP_PATH": str(root / "latest" / "opp"),
        "LD_LIBRARY_PATH": first_in("LD_LIBRARY_PATH", root / "latest" / "lib64"),
        "PYTHONPATH": first_in("PYTHONPATH", root / "python"),
        LIBRARY_VARIABLE: str(root / "latest" / "lib64" / _LIBRARY),
    }


def _cached_standin() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mindtrain"
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    root = cache / f"standin-{importlib.metadata.version('mindspore')}-{platform.machine()}-{recipe}"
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
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    compiler = next(filter(None, map(shutil.which, candidates)), None)
    if compiler is None:
        raise MindtrainError(
            f"Rehearsal needs a C++ compiler to build its stand-in for CANN, and found no {' or '.join(candidates)}. "
            "Install one (apt install g++), or set CXX."
        )
    libraries, symbols = _needs_of_plugins()
    definitions = []
    for number, symbol in enumerate(sorted(symbols)):
        kind, value = next((result for pattern, result in _RESULTS.items() if re.match(pattern, symbol)), ("long", "0"))
        function = f"{kind} stub{number}(void *self)"
        definitions.append(f'{function} asm("{symbol}");\n{function} {{ return {value}; }}\n')
    for name, text in _PYTHON_FILES.items():
        (root / "python" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "python" / name).write_text(text)
    lib64 = root / "latest" / "lib64"  # MindSpore looks for these very names
    for folder in (lib64, root / "latest" / "opp"):
        folder.mkdir(parents=True, exist_ok=True)
    _compile(compiler, _HEADER + "".join(definitions), lib64 / _LIBRARY)
    _compile(compiler, _PATIENT_WAIT, root / "python" / "patient_wait.so")
    for name in libraries:
        if not (lib64 / name).is_symlink():
            (lib64 / name).symlink_to(_LIBRARY)


def _compile(compiler: str, source: str, library: Path) -> None:
    command = [compiler, "-shared", "-fPIC", "-w", "-D_GLIBCXX_USE_CXX11_ABI=0", "-x", "c++", "-", "-o", str(library)]
    built = subprocess.run(command, input=source, capture_output=True, text=True)
    if built.returncode:
        raise MindtrainError(f"{compiler} could not build the stand-in toolkit: {built.stderr.strip()[-500:]}")


def _needs_of_plugins() -> tuple[set[str], set[str]]:
    """Return the libraries and symbols that the plugins link against, or look up by name as they run."""
    spec = importlib.util.find_spec("mindspore")
    assert spec and spec.origin
    lib = Path(spec.origin).parent / "lib"
    search = os.pathsep.join(str(lib / folder) for folder in ("", "plugin", "plugin/ascend"))
    libraries, symbols = set(_LOADED_BY_NAME), set()
    for plugin in (lib / "plugin" / name for name in _PLUGINS):
        if not plugin.exists():
            raise MindtrainError(f"This MindSpore has no Ascend compiler: {plugin} is missing.")
        environment = os.environ | {"LD_LIBRARY_PATH": search, "LC_ALL": "C"}
        linked = subprocess.run(
            ["ldd", "-r", plugin], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        libraries |= set(re.findall(r"(\S+) => not found", linked.stdout))
        symbols |= set(re.findall(r"undefined symbol: (?!_?Py|\w*mindspore)(\w+)", linked.stdout))
        with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            symbols |= {name.decode() for name in re.findall(rb"acl[A-Za-z][A-Za-z0-9]+(?=\0)", contents)}
    return libraries, symbols | {f"{name}GetWorkspaceSize" for name in symbols if name.startswith("aclnn")}
