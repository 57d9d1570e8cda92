"""Every private MindSpore API that the package uses, so that an upgrade has one file to check."""

import contextlib
import ctypes
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore._c_expression import MSContext
from mindspore.common.initializer import initializer
from mindspore.communication import get_group_size, get_rank
from mindspore.graph import api as graph_api
from mindspore.graph.api import _cell_graph_executor
from mindspore.nn.wrap.cell_wrapper import _VirtualDatasetCell
from mindspore.ops._grad_experimental.grad_base import bprop_getters
from mindspore.ops.auto_generate import (
    AdamW,
    BitwiseAndTensor,
    BitwiseXorTensor,
    Clone,
    CumsumExt,
    EmbeddingDenseBackward,
    FlashAttentionScore,
    FlashAttentionScoreGrad,
    FusedInferAttentionScore,
    GeluExt,
    GroupedMatmul,
    IndexSelect,
    InplaceAddExt,
    InplaceCopy,
    KVCacheScatterUpdate,
    LayerNormExt,
    LayerNormGrad,
    LinalgVectorNorm,
    MaxDim,
    MeanExt,
    MoeTokenPermute,
    MoeTokenUnpermute,
    Narrow,
    RmsNorm,
    RotaryPositionEmbedding,
    Scatter,
    SoftmaxBackward,
    SplitWithSize,
    StackExt,
    SumExt,
    Swiglu,
    TopkExt,
)
from mindspore.ops.operations._sequence_ops import TensorToTuple, TupleToTensor
from mindspore.ops.operations.math_ops import NPUClearFloatStatusV2, NPUGetFloatStatusV2
from mindspore.parallel._auto_parallel_context import auto_parallel_context
from mindspore.profiler import _ExperimentalConfig as ProfilerOptions
from mindspore.train.dataset_helper import _DataWrapper
from mindspore.train.mind_ir_pb2 import AttributeProto, ModelProto, TensorProto

__all__ = [
    "AdamW",
    "BitwiseAndTensor",
    "BitwiseXorTensor",
    "CumsumExt",
    "EmbeddingDenseBackward",
    "IndexSelect",
    "InplaceCopy",
    "LinalgVectorNorm",
    "MaxDim",
    "MeanExt",
    "Narrow",
    "Scatter",
    "SoftmaxBackward",
    "SplitWithSize",
    "StackExt",
    "SumExt",
    "TopkExt",
    "AttributeProto",
    "FlashAttentionScore",
    "FlashAttentionScoreGrad",
    "FusedInferAttentionScore",
    "GeluExt",
    "GroupedMatmul",
    "InplaceAddExt",
    "KVCacheScatterUpdate",
    "LayerNormExt",
    "LayerNormGrad",
    "ModelProto",
    "MoeTokenPermute",
    "MoeTokenUnpermute",
    "NPUClearFloatStatusV2",
    "NPUGetFloatStatusV2",
    "ProfilerOptions",
    "RmsNorm",
    "RotaryPositionEmbedding",
    "Swiglu",
    "TensorProto",
    "TensorToTuple",
    "TupleToTensor",
]


def ascend_chip() -> str:
    """Return the chip family as MindSpore names it: ascend910, ascend910b, ascend910_93."""
    return MSContext.get_instance().get_ascend_soc_version()


def name_simulated_chip(standin_library: str, chip: str, family: str) -> None:
    """Tell the compiler which chip it is compiling for. The dry run skips that, and Python has no setter for it."""
    ascend_chip()  # the first read initialises the name, and would undo the change
    core = ctypes.CDLL(str(Path(ms.__file__).parent / "lib" / "libmindspore_core.so"))
    for setter, text in (("19set_ascend_soc_name", chip), ("22set_ascend_soc_version", family)):
        ctypes.CDLL(standin_library).set_context_string(
            core["_ZN9mindspore9MsContext11GetInstanceEv"], core[f"_ZN9mindspore9MsContext{setter}ERKSs"], text.encode()
        )


class _SharedPointer(ctypes.Structure):
    # With a third word, ctypes has the result written to memory, which is how C++ returns a shared_ptr.
    _fields_ = [(name, ctypes.c_void_p) for name in ("target", "counts", "unused")]


def cluster_exit_steps() -> tuple[Callable[[], None], Callable[[], None]] | None:
    """Return the two halves of a worker's exit: unregistering from the scheduler, and closing the connections.

    Return None if MindSpore will not unregister this process, or if this build lacks one of the functions.
    """
    prefix, worker = "N9mindspore11distributed7cluster", "8topology16ComputeGraphNode"
    try:
        library = ctypes.CDLL(str(Path(ms.__file__).parent / "lib" / "libmindspore_cluster.so"))
        has_raised = library["_ZN9mindspore11distributed27cluster_exit_with_exceptionEv"]
        instance, finalize = (library[f"_Z{prefix}14ClusterContext{name}"] for name in ("8instanceEv", "8FinalizeEj"))
        node_of = library[f"_ZNK{prefix[1:]}14ClusterContext4nodeEv"]
        stop_beating = library[f"_Z{prefix}{worker}19StopHeartBeatThreadEv"]
        unregister = library[f"_Z{prefix}{worker}10UnregisterEv"]
        methods = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTV{prefix}{worker}E"))
    except (OSError, AttributeError, ValueError):
        return None
    has_raised.restype, instance.restype = ctypes.c_bool, _SharedPointer
    node_of.restype = ctypes.POINTER(ctypes.c_void_p)
    if has_raised():
        return None
    context = ctypes.c_void_p(instance().target)
    node = ctypes.c_void_p(node_of(context)[0])
    # An object's first word points two words into its class's table of methods. Other launchers make other classes.
    if not node.value or ctypes.c_void_p.from_address(node.value).value != methods + 2 * ctypes.sizeof(node):
        return None

    def sign_off() -> None:
        stop_beating(node)
        unregister(node)

    # A timeout of 0 closes the connections without unregistering.
    return sign_off, lambda: finalize(context, 0)


def with_split_inputs(network: nn.Cell) -> nn.Cell:
    """Mark `network`'s inputs as the dataset, which the compiler splits by `dataset_strategy`."""
    return _VirtualDatasetCell(network)


def weight_reader() -> ops.Primitive:
    """Return an operator that makes the compiler read a parameter's value, and is then optimised away.

    MindSpore's own instance of it hands on the parameter unread.
    """
    return ops.Primitive("identity")


def forget_accumulation() -> None:
    """Compiling a step with accumulation leaves a setting behind that breaks the next graph without it."""
    auto_parallel_context().set_grad_accumulation_step(1)


def share_one_graph(cells: Sequence[nn.Cell]) -> None:
    """Do what `lazy_inline` does, for cells that are built already."""
    key = f"lazy_inline_{uuid.uuid4().hex}"
    for cell in cells:
        cell.cell_init_args = key


def has_shared_graph(cell: nn.Cell) -> bool:
    return "cell_init_args" in vars(cell)


def graph_attributes(value: nn.Cell | ops.Primitive) -> dict[str, Any]:
    """Return a cell's or an operator's attributes, without those that only tell one instance from another."""
    naming = ("_create_time", "_id", "_param_prefix", "_exist_objs", "_exist_names", "_compile_cache", "instance_name")
    attributes = {name: attribute for name, attribute in vars(value).items() if name not in naming}
    # Only PyNative mode runs this child.
    children = {name: cell for name, cell in attributes.get("_cells", {}).items() if name != "_recompute_cell"}
    return attributes | {"_cells": children}


@contextlib.contextmanager
def caching_graphs(folder: Path, key_file: Path) -> Iterator[None]:
    """Turn the compile cache on, for graphs that are valid while `key_file` keeps its contents.

    It numbers graphs in the order of their compiling, so it must be off again before any other is compiled.
    """
    variables = {"MS_COMPILER_CACHE_ENABLE": "1", "MS_COMPILER_CACHE_PATH": str(folder)}
    with mock.patch.object(graph_api, "_get_compile_cache_dep_files", lambda: [str(key_file)]):
        os.environ.update(variables)
        try:
            yield
        finally:
            del os.environ["MS_COMPILER_CACHE_ENABLE"]


def compiled_graph(cell: nn.Cell) -> bytes:
    """Return this rank's partitioned graph of a compiled cell, as MindIR."""
    phase = f"{cell.phase}.{cell.create_time}.{id(cell)}.{cell.arguments_key}"
    return _cell_graph_executor._get_func_graph_proto(cell, phase, "mind_ir")


def parameter_layouts(cell: nn.Cell) -> dict[str, tuple[Any, ...]]:
    """Return each parameter's device matrix and tensor map, and its rank in and size of any optimiser group."""
    splits = {}
    for name, (device_matrix, tensor_map, _, _, _, group, *_) in cell.parameter_layout_dict.items():
        in_group = (get_rank(group), get_group_size(group)) if group else ()
        splits[name] = (device_matrix, tensor_map, *in_group)
    return splits


def fed_by_queue(
    step: nn.Cell, dataset: ms.dataset.Dataset, example: Sequence[np.ndarray], shards: int
) -> tuple[nn.Cell, Callable[[], None]]:
    """Return `step` reading one batch a call from a device queue, and the function that starts filling the queue.

    The public helpers start sending at once, and either hide each step's result or expect changing shapes.
    `shards` is how many ranks' batches make up the tensors that the graph is written for.
    """
    dtypes = [ms.Tensor(column).dtype for column in example]
    shapes = [list(column.shape) for column in example]
    queue = dataset.device_que(send_epoch_end=False, queue_name=_cell_graph_executor.get_queue_name("dataset") or "")
    _cell_graph_executor.init_dataset(queue.queue_name, 1, 1, dtypes, shapes, dataset.input_indexs, phase="dataset")
    whole_shapes = [[shape[0] * shards, *shape[1:]] for shape in shapes]
    graph = _DataWrapper(step, dtypes, whole_shapes, queue.queue_name).add_flags(sink_mode=True)
    return graph, functools.partial(queue.send, 1)


def wrap_gradient_rule(name: str, wrap: Callable[[ops.Primitive, Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, differentiate the operators called `name` by the rule that `wrap` makes of MindSpore's own."""
    stock = bprop_getters[name]

    def rule_for(operator: ops.Primitive) -> Callable[..., Any]:
        return wrap(operator, stock(operator))

    bprop_getters.update({key: rule_for for key, getter in bprop_getters.items() if getter is stock})


def gathers_a_weight(gather: ops.Primitive) -> bool:
    """Say whether the compiler made this AllGather, for a weight that the optimiser shards."""
    return "parallel_optimizer" in getattr(gather, "instance_name", "")


def float32_twin(weight: ms.Parameter, prefix: str) -> ms.Parameter:
    """Return lazy float32 zeros that the compiler slices as it does `weight`. `clone` cannot change the dtype."""
    twin = ms.Parameter(initializer("zeros", weight.shape, ms.float32))
    twin.param_info = weight.param_info.clone()
    twin.param_info.obj = twin
    weight.param_info.cloned_obj = [*getattr(weight.param_info, "cloned_obj", []), twin]
    twin.name = f"{prefix}.{weight.name}"
    twin.requires_grad = False
    return twin


def keep_on_host(parameter: ms.Parameter) -> None:
    """Do what `Parameter(device="CPU")` does, for a parameter that is made already."""
    parameter._set_user_data("parameter_device", "CPU")


def wait_for_copies_to_host() -> ops.Primitive:
    """Return a MoveTo that keeps its place among the in-place operators.

    It queues behind all earlier copies to the host, and MindSpore has the cores wait for it three operators later.
    """
    return ops.MoveTo().add_prim_attr("side_effect_mem", True).add_prim_attr("backward_prefetch", 1)


def offloaded_copy(prefetch: int) -> ops.Primitive:
    """Return an operator whose result the host keeps, until `prefetch` operators before the backward pass reads it."""
    return Clone()._offload(prefetch)


def overwrite(parameter: ms.Parameter, values: np.ndarray) -> None:
    """Replace a compiled parameter's data, without the compiler slicing it a second time."""
    # Converted on the host, so that no whole float32 copy is ever placed on the device.
    host = np.require(values, ms.dtype_to_nptype(parameter.dtype), ["C", "W"])
    parameter.set_data(ms.Tensor.from_numpy(host), slice_shape=parameter.sliced)


def own_aicpu_operators() -> set[str]:
    """Return the operators that MindSpore hands to AICPU kernels of its own. Their adapters' names begin with Cust."""
    library = Path(ms.__file__).parent / "lib" / "plugin" / "ascend" / "libmindspore_ascend_res_manager.so"
    return {name.decode() for name in re.findall(rb"OpAdapterINS1_\d+czCust([A-Za-z0-9]+?)EE", library.read_bytes())}
