"""What one rank's step does, counted from its graph and from the compiler's log."""

import itertools
import math
import re
from collections import Counter
from typing import Any

from mindtrain.rehearsal.graph import Operation, RankGraph

COLLECTIVES = ("AllGather", "AllReduce", "AlltoAll", "AlltoAllV", "Broadcast", "Receive", "ReduceScatter", "Send")
_FUSED = re.compile(
    r"(Flash|FusedInfer)AttentionScore|GroupedMatmul|(Inner)?MoeToken|(Rms|Layer)Norm|RotaryPositionEmbedding|Swiglu|(Fast)?Ge[Ll][Uu]|AdamW$"
)
NO_WORK = {"Load", "Reshape", "Shape", "StopGradient", "ExpandDims", "Squeeze", "ScalarToTensor"}
# Tuple bookkeeping always runs on the host, and a view only rewrites strides.
NO_DATA = re.compile(r"Real(MakeTuple|TupleGetItem|MakeList)|.*View|Reshape|Shape")
_CACHE_WRITE = "KVCacheScatterUpdate"
PRODUCT = re.compile(r"Mat[Mm]ul|Dense")
HOST_READS = ("TensorToList", "TensorToScalar", "TensorToTuple")
MIB = 2**20


def _matrix_shapes(operation: Operation, arguments: list[Any]) -> list[tuple[int, ...]]:
    operands = [
        item for argument in arguments[:2] for item in (argument if type(argument) in (list, tuple) else [argument])
    ]
    return [item.shape for item in (*operands, *operation.results[:1]) if item is not None]


def product_flops(name: str, shapes: list[tuple[int, ...]]) -> float:
    """Two for each multiplication. However they are transposed, the three matrices' sizes hold m, k and n twice."""
    if len(shapes) < 3 or any(min(shape, default=0) < 0 for shape in shapes):
        return 0.0
    stacked = [math.prod(shape[:-2]) for shape in shapes]
    # A batch repeats the product. A stack of experts does not: each row meets one of them.
    repeats = 1 if "Grouped" in name else max(stacked)
    return 2 * repeats * math.sqrt(math.prod(math.prod(shape[-2:]) for shape in shapes))


def count_graph(graph: RankGraph) -> dict[str, Any]:
    calls: Counter[str] = Counter()
    output_bytes: Counter[str] = Counter()
    products = 0.0
    for operation, arguments in graph.typed_operations():
        if PRODUCT.search(operation.name):
            products += product_flops(operation.name, _matrix_shapes(operation, arguments))
        if operation.name not in NO_WORK:
            calls[operation.name] += 1
            # A cache write's result is the cache itself, of which it writes only the new slots.
            written = arguments[2:3] if operation.name == _CACHE_WRITE else operation.results
            output_bytes[operation.name] += sum(result.nbytes for result in written)
    others = [
        name
        for name in calls
        if name not in (*COLLECTIVES, "MoveTo") and not PRODUCT.search(name) and "AttentionScore" not in name
    ]
    return {
        "operators": sum(calls.values()),
        "matmul_tflop": round(products / 1e12, 3),
        "non_matmul_output_mib": round(sum(output_bytes[name] for name in others) / MIB, 2),
        "fused_kernels": {name: calls[name] for name in sorted(calls) if _FUSED.match(name)},
        "collectives": {
            name: {"calls": calls[name], "output_mib": round(output_bytes[name] / MIB, 2)}
            for name in COLLECTIVES
            if calls[name]
        },
    }


def count_host_reads(graph: RankGraph) -> dict[str, int]:
    """Count the operators that turn a tensor into host values. Each runs on the CPU, after waiting for the card."""
    calls = Counter(operation.name for operation in graph.operations())
    return {name: calls[name] for name in HOST_READS if calls[name]}


def count_runs_of_host_reads(graph: RankGraph) -> int:
    """Count the reads in the graph's own order, taking those with no work between them as one."""
    names = (each.name for each in graph.operations() if each.name not in NO_WORK and not NO_DATA.fullmatch(each.name))
    return sum(is_read for is_read, _ in itertools.groupby(names, (*HOST_READS, "MoveTo").__contains__))


def read_compiler_log(text: str) -> dict[str, Any]:
    """Slow operators have no prebuilt kernel, so CANN compiles and launches them through its older interface."""

    def selected(kinds: str) -> set[str]:
        return set(re.findall(rf"(\w+) select (?:{kinds}) kernel", text))

    def peak(label: str) -> int | None:
        return max(map(int, re.findall(rf"{label}\): (\d+)M", text)), default=None)

    on_host = selected("host|cpu") | set(re.findall(r"(\w+)-op\d+ should backoff", text))
    return {
        "peak_memory_mib": peak("without fragments"),
        "peak_with_fragments_mib": peak("with fragments"),
        "slow_operators": sorted(selected("aclop")),
        "host_operators": sorted(name for name in on_host if not NO_DATA.fullmatch(name)),
    }
