"""Generating C++ stubs for every CANN symbol that MindSpore's Ascend plugin needs and our driver does not define."""

import importlib.util
import mmap
import os
import re
import subprocess
from pathlib import Path

from mindtrain.errors import MindtrainError

_PLUGINS = (
    "libmindspore_ascend.so.2",
    "libmindspore_ops_ascend.so",
    "ascend/libd_collective.so",
    "ascend/libhccl_plugin.so",
    "ascend/libmindspore_ascend_res_manager.so",
    "ascend/libmindspore_graph_ir.so",
)
_LOADED_BY_NAME = ("libacl_op_compiler.so", "libacl_tdt_channel.so", "libopapi.so")
_HCCL_HEADER = "include/mindspore/ccsrc/plugin/ascend/res_manager/hccl_adapter/plugin/hccl_plugin.h"
_OPERATOR = re.compile(r"aclnn(?!Init|Finalize)(\w+?)(GetWorkspaceSize)?")

# Symbols whose callers use the result. The first match gives (return type, returned value); the rest return 0.
_RESULTS = {
    # These would move data, so they answer "not supported" rather than do nothing.
    r"Hccl(Reduce|Scatter|AlltoAllVC|AllGatherV|ReduceScatterV|BatchSendRecv|CommInitCluster\w+|CreateSubComm\w+)$": (
        "long",
        "5",
    ),
    r"acl(op)?Create": ("void *", "any_handle"),
    r"_ZNK2ge12AscendString9GetString": ("const char *", '""'),
    r"_ZN2ge8OperatorC[12]": ("void *", "memset(self, 0, 24)"),
    r"_ZN2ge\d+(AscendString|Shape|Tensor|TensorDesc)C[12]": ("void *", "memset(self, 0, 16)"),
    r"_ZN2ge8Operator(7SetAttr|8SetInput)": ("void *", "self"),
    r"_ZNK2ge8Operator(7GetName|9GetOpType)Ev": ("std::string", "{}"),
    r"_ZNK2ge(10TensorDesc8GetShape|6Tensor13GetTensorDesc)": ("Blank<2>", "{}"),
    r"_ZN2ge15OperatorFactory14CreateOperator|_ZNK2ge5Shape7GetDims": ("Blank<3>", "{}"),
}


def stub_source(symbols: set[str]) -> str:
    return '#include "stubs.h"\n' + "".join(_stub(*numbered) for numbered in enumerate(sorted(symbols)))


def _stub(number: int, symbol: str) -> str:
    if operator := _OPERATOR.fullmatch(symbol):
        if operator[2]:
            return f'extern "C" int {symbol}() __attribute__((alias("mindtrain_any_arguments")));\n'
        launch = f'mindtrain_launch("{operator[1]}", executor, stream)'
        return f'extern "C" int {symbol}(void *, long, void *executor, void *stream) {{ return {launch}; }}\n'
    kind, value = next((result for pattern, result in _RESULTS.items() if re.match(pattern, symbol)), ("long", "0"))
    function = f"{kind} stub{number}(void *self)"
    # A weak symbol gives way to the driver's own definition.
    return f'{function} asm("{symbol}") __attribute__((weak));\n{function} {{ return {value}; }}\n'


def needs_of_plugins() -> tuple[set[str], set[str]]:
    """Return the libraries and symbols that the plugins link against, or look up by name as they run."""
    spec = importlib.util.find_spec("mindspore")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    lib = package / "lib"
    search = os.pathsep.join(str(lib / folder) for folder in ("", "plugin", "plugin/ascend"))
    libraries, symbols = set(_LOADED_BY_NAME), {"HcclSetConfig"}
    for plugin in (lib / "plugin" / name for name in _PLUGINS):
        if not plugin.exists():
            raise MindtrainError(f"This MindSpore has no Ascend compiler: {plugin} is missing.")
        environment = os.environ | {"LD_LIBRARY_PATH": search, "LD_PRELOAD": "", "LC_ALL": "C"}
        linked = subprocess.run(
            ["ldd", "-r", plugin], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        libraries |= set(re.findall(r"(\S+) => not found", linked.stdout))
        symbols |= set(re.findall(r"undefined symbol: (?!_?Py|\w*mindspore)(\w+)", linked.stdout))
        with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            symbols |= {name.decode() for name in re.findall(rb"acl[A-Za-z][A-Za-z0-9]+(?=\0)", contents)}
    symbols |= set(re.findall(r"ORIGIN_METHOD\((\w+)", (package / _HCCL_HEADER).read_text(encoding="utf-8")))
    operators = {match[1] for match in map(_OPERATOR.fullmatch, symbols) if match}
    return libraries, symbols | {f"aclnn{name}{suffix}" for name in operators for suffix in ("", "GetWorkspaceSize")}
