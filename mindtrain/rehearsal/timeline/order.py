"""Reading a dry run's launches, in the host's order, each with its stream and the types of its tensors."""

import csv
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mindtrain.errors import MindtrainError
from mindtrain.rehearsal.graph import TensorType
from mindtrain.rehearsal.timeline.recording import COMMUNICATION, FINAL_GRAPHS, ORDER

RECORD_EVENT, WAIT_FOR_EVENT = "StreamSend", "StreamRecv"
BRANCH = "Switch"
"""Stands for the host's choice of the next graph, which the record does not list."""
TO_HOST, TO_CARD = "CopyToHost", "CopyToCard"
"""Stand for the copies of offloaded tensors, which have streams of their own, and for which the host does not wait."""

_ROW = re.compile(r'"(\d+)","(.*?)","\d*","(\d+)","@kernel_graph(\d+):')
_ROW_END = re.compile(r'","(\d*)","([^"]*)"$')
_NODE = re.compile(r"  %\d+\(.*?\) = (?:PrimFunc_)?(\w+)\((.*?)\)(?: \{instance| \w+_attrs: |$)")
_FULL_NAME = "      # Fullname with scope: ("
_TENSOR = re.compile(r"<((?:B?Float|U?Int|Complex)\d+|Bool)x\w*\[const vector\]\{([-\d, ]*)\}>")
_INTEGER = re.compile(r"I64\((-?\d+)\)")
_LEADING_OPERANDS = re.compile(r"(?:%[^,]+(?:, |$))*")
_SCOPE = re.compile(r"/(\w+)-[A-Za-z_]\w*(?=/)")


class Kernel(NamedTuple):
    operator: str
    inputs: tuple[TensorType, ...] = ()
    """A tensor that is passed twice is listed once."""
    outputs: tuple[TensorType, ...] = ()
    integers: tuple[int, ...] = ()
    """Its constant integer arguments."""
    on_host: bool = False


_EVENT_KERNELS = {name: Kernel(name) for name in (RECORD_EVENT, WAIT_FOR_EVENT)}


class Launch(NamedTuple):
    kernel: Kernel
    stream: int = 0
    event: int | None = None
    group: str = ""
    ranks: tuple[int, ...] = ()
    """The members of `group`."""
    peer: int | None = None
    """The rank at the other end of a Send or a Receive."""
    scope: str = ""


class _Graph(NamedTuple):
    kernels: dict[int, Kernel]
    """By the hash of the node's full name. A full-size step has too many long names to keep."""
    ends_in_branch: bool


def read_launches(folder: Path, evaluates: bool = False) -> Iterator[Launch]:
    """Yield a training step's launches. If it `evaluates`, the dry run's last graph is the evaluation's."""
    graphs = {int(path.name.split("_")[2]): path for path in sorted(folder.glob(FINAL_GRAPHS))}
    read = functools.cache(lambda number: _read_graph(graphs[number]))
    members, peers = _read_communication(folder / COMMUNICATION)
    evaluation = [graph for _, _, _, graph, _, _ in _rows(folder / ORDER)][-1] if evaluates else None
    previous = None
    for index, name, stream, graph, event, group in _rows(folder / ORDER):
        if graph == evaluation:
            return
        if graph not in graphs:  # an operator that Python ran by itself, before the step
            continue
        # Nothing depends on an event, so a saved graph has none.
        kernel = _EVENT_KERNELS.get(name.rpartition("/")[2].partition("-")[0]) or read(graph).kernels.get(hash(name))
        if kernel is None:
            raise MindtrainError(f"No graph in {folder} has the kernel {name}.")
        if previous not in (None, graph) and read(previous).ends_in_branch:
            yield Launch(Kernel(BRANCH, on_host=True))
        previous = graph
        ranks = members.get(group, ())
        yield Launch(kernel, stream, event, group, ranks, peers.get(index), _scope(name))


def _rows(path: Path) -> Iterator[tuple[int, str, int, int, int | None, str]]:
    """This is not quite CSV: a constant's value may hold line breaks, and quotation marks after a backslash."""
    start = None
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            start = start or _ROW.match(line)
            if start and (end := _ROW_END.search(line[-200:])):
                yield int(start[1]), start[2], int(start[3]), int(start[4]), int(end[1]) if end[1] else None, end[2]
                start = None


def _read_communication(path: Path) -> tuple[dict[str, tuple[int, ...]], dict[int, int]]:
    """Return each group's ranks, and the peer of each Send and Receive by its place in the order."""
    members, peers = {}, {}
    if path.exists():
        with path.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                if row["group"] not in members:
                    members[row["group"]] = tuple(map(int, row["comm_rank"].split()))
                if peer := row["dest_rank"] or row["src_rank"]:
                    peers[int(row["index"])] = int(peer)
    return members, peers


def _read_graph(path: Path) -> _Graph:
    """A node is a line with its call, lines with its types as the front end and the device have them, and its name."""
    kernels: dict[int, Kernel] = {}
    distinct: dict[Kernel, Kernel] = {}
    types: list[str] = []
    call = returned = ""
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            if line.startswith("      #"):
                if line.startswith(_FULL_NAME) and (node := _NODE.match(call)):
                    kernel = _kernel(node[1], node[2], call, types)
                    kernels[hash(line[len(_FULL_NAME) : -2])] = distinct.setdefault(kernel, kernel)
                elif call.startswith("  Return("):
                    returned = types[0]
            elif line.startswith("      : "):
                types.append(line)
            elif line.startswith(("  %", "  Return(")):
                call, types = line.rstrip(), []
            elif call and not types:  # a constant's value goes on over several lines
                call += line.rstrip()
    return _Graph(kernels, "Tensor[Bool]" in returned)


def _kernel(operator: str, arguments: str, call: str, types: list[str]) -> Kernel:
    inputs, outputs = _tensors(next((line for line in types if _TENSOR.search(line)), ""))
    if operands := _LEADING_OPERANDS.findall(arguments)[0].rstrip(", "):
        names = operands.split(", ")
        # The two factors of a product keep their places, even if they are one tensor.
        repeated = {index for index, name in enumerate(names) if index > 1 and name in names[:index]}
        inputs = tuple(tensor for index, tensor in enumerate(inputs) if index not in repeated)
    if operator == "MoveAssign" or (operator == "MoveTo" and "Bool(1)" not in arguments):
        return Kernel(TO_HOST if operator == "MoveAssign" or '"CPU"' in arguments else TO_CARD, inputs[:1])
    on_host = "kernel_backoff_with" in call or 'primitive_target: "CPU"' in call or '"CPU"' in arguments
    return Kernel(operator, inputs, outputs, tuple(map(int, _INTEGER.findall(arguments))), on_host)


@functools.lru_cache(maxsize=4096)
def _tensors(types: str) -> tuple[tuple[TensorType, ...], ...]:
    return tuple(
        tuple(
            TensorType(dtype.lower(), tuple(map(int, filter(None, shape.split(",")))))
            for dtype, shape in _TENSOR.findall(side)
        )
        for side in types.partition(" -> ")[::2]
    )


def _scope(name: str) -> str:
    return _short_scope(name.rpartition("/")[0])


@functools.lru_cache(maxsize=16384)
def _short_scope(scope: str) -> str:
    """Return the innermost cells' names, such as `3.attention.q`, and say so if this is their gradient."""
    cells = ".".join(_SCOPE.findall(f"{scope}/")[-4:])
    return f"gradient of {cells}" if cells and "/Gradients/" in f"/{scope}" else cells
