"""The timeline, against hand calculation. test_rehearse.py checks it on a real compile."""

import json
from pathlib import Path

import pytest

from mindtrain.errors import MindtrainError
from mindtrain.rehearsal.graph import TensorType
from mindtrain.rehearsal.timeline.breakdown import PARTS, break_down
from mindtrain.rehearsal.timeline.estimate import simulate_records
from mindtrain.rehearsal.timeline.order import Kernel, Launch, read_launches
from mindtrain.rehearsal.timeline.simulation import simulate
from mindtrain.rehearsal.timeline.tasks import CORES, Kind, Task, count_host_waits, tasks_of
from mindtrain.training.card_rates import CardRates, rates_of

READ = Task("TensorToTuple", Kind.HOST_WAIT)


def matrix(seconds):
    return Task("MatMul", Kind.MATRIX, 0, seconds, (CORES,))


def vector(seconds):
    return Task("Add", Kind.VECTOR, 0, seconds, (CORES,))


def collective(seconds, stream=1, links=(1,)):
    return Task("AllGather", Kind.COMMUNICATION, stream, seconds, links)


def after(stream, waiting):
    """Make the stream `waiting` wait for what `stream` has been given so far. Event numbers are used again."""
    return [Task("record", Kind.RECORD, stream, event=7), Task("wait", Kind.WAIT, waiting, event=7)]


def played(stages, launch=0.0):
    """Return the step's time, and each stage's parts that are not zero."""
    spans = simulate(dict(enumerate(stages)), launch)
    step = max(span.end for own in spans.values() for span in own)
    parts = [break_down(own, step) for own in spans.values()]
    assert all(sum(own.values()) == pytest.approx(step) for own in parts)
    return step, [{name: seconds for name, seconds in own.items() if seconds} for own in parts]


def test_a_collective_is_exposed_only_while_the_cores_wait_for_it():
    start = [matrix(2), *after(0, 1), collective(5)]
    at_once, later = [*start, *after(1, 0), matrix(3), vector(1)], [*start, matrix(3), *after(1, 0), vector(1)]
    assert played([at_once]) == (11, [{"matrix": 5, "vector": 1, "exposed_communication": 5}])
    assert played([later]) == (8, [{"matrix": 5, "vector": 1, "exposed_communication": 2}])


@pytest.mark.parametrize(("links", "step"), [((2,), 5), ((1, 2), 8)])
def test_collectives_run_together_unless_they_share_a_link(links, step):
    assert played([[collective(5), collective(3, stream=2, links=links)]])[0] == step


def test_a_collective_that_waits_for_one_link_leaves_its_others_free():
    tasks = [collective(5), collective(1, stream=2, links=(1, 2)), collective(4, stream=3, links=(2,))]
    assert played([tasks])[0] == 6


def test_a_link_goes_to_the_collective_that_is_ready_first():
    assert played([[matrix(4), *after(0, 1), collective(1), collective(3, stream=2)]])[0] == 5


def test_launches_hide_behind_long_kernels_but_not_short_ones():
    assert played([[matrix(10), *[vector(0.5)] * 4]], launch=1) == (13, [{"matrix": 10, "vector": 2, "launches": 1}])
    assert played([[vector(0.5)] * 4], launch=1) == (4.5, [{"vector": 2, "launches": 2.5}])


def test_a_host_wait_loses_the_hosts_lead():
    """The product ends at 11. The second read is over at 12, and the sums are launched at 13 and 14."""
    tasks = [matrix(10), READ, READ, vector(0.5), vector(0.5)]
    assert played([tasks], launch=1) == (14.5, [{"matrix": 10, "vector": 1, "launches": 1, "host_waits": 2.5}])


def test_the_host_waits_for_every_stream():
    assert played([[collective(6), matrix(1), READ, matrix(2)]]) == (8, [{"matrix": 3, "exposed_communication": 5}])


def test_reads_with_no_work_between_them_are_one_wait():
    assert count_host_waits([matrix(1), READ, *after(0, 1), READ, vector(1), READ, collective(1), READ]) == 3


def pipeline(orders, stage_of, seconds):
    """Each stage runs its passes in order. A pass is a kind, a micro-batch and a chunk, as in F10.

    F and B are the forward and backward passes. W is the weights' gradient, where that is split from B.
    """
    stages, streams = [], {}
    for stage, order in enumerate(orders):
        stages.append(tasks := [])
        for name in order.split():
            kind, micro, chunk = name[0], name[1], int(name[2])
            step = {"F": 1, "B": -1, "W": 0}[kind]
            source, target = stage_of.get(chunk - step, stage), stage_of.get(chunk + step, stage)
            if source != stage:
                stream = streams.setdefault((stage, kind, chunk, "in"), len(streams) + 1)
                meeting = {"meeting": (kind, micro, chunk), "ranks": (source, stage)}
                tasks += [*after(0, stream), Task("Receive", Kind.COMMUNICATION, stream, **meeting), *after(stream, 0)]
            tasks.append(matrix(seconds[kind]))
            if target != stage:
                stream = streams.setdefault((stage, kind, chunk, "out"), len(streams) + 1)
                meeting = {"meeting": (kind, micro, chunk + step), "ranks": (stage, target)}
                tasks += [*after(0, stream), Task("Send", Kind.COMMUNICATION, stream, **meeting)]
    return stages


def test_the_bubble_of_1f1b_is_one_micro_batch_for_each_other_stage():
    orders = ["F00 F10 F20 B00 B10 B20", "F01 F11 B01 F21 B11 B21", "F02 B02 F12 B12 F22 B22"]
    stages = pipeline(orders, {0: 0, 1: 1, 2: 2}, {"F": 2, "B": 4})
    assert played(stages) == ((3 + 2) * 6, [{"matrix": 3 * 6, "bubble": 2 * 6}] * 3)


def test_two_interleaved_chunks_halve_the_bubble():
    """In Megatron's schedule the bubble is (stages - 1) micro-batches over the chunks. Stage 1 feeds stage 0."""
    orders = ["F00 F10 F02 F12 B02 B12 B00 B10", "F01 F11 F03 B03 F13 B13 B01 B11"]
    stages = pipeline(orders, {0: 0, 1: 1, 2: 0, 3: 1}, {"F": 1, "B": 2})
    assert played(stages) == (15, [{"matrix": 12, "bubble": 6 / 2}] * 2)


def test_a_v_shaped_schedule_sends_both_ways_and_fills_its_gaps_with_weight_gradients():
    """Only stage 1's first moment is idle, and stage 0's last."""
    orders = ["F00 F10 F03 B03 F13 B13 W03 B00 W13 B10 W00 W10", "F01 F02 F11 F12 B02 B01 B12 B11 W02 W01 W12 W11"]
    stages = pipeline(orders, {0: 0, 1: 1, 2: 1, 3: 0}, {"F": 1, "B": 1, "W": 1})
    assert played(stages) == (13, [{"matrix": 12, "bubble": 1}] * 2)


def test_a_stage_alone_never_waits_and_stages_that_wait_for_each_other_hang():
    first, second = pipeline(["F00 B00", "F01 B01"], {0: 0, 1: 1}, {"F": 1, "B": 2})
    assert played([first]) == (3, [{"matrix": 3}]) and played([first, second])[0] == 6
    with pytest.raises(MindtrainError, match="would hang: rank 0 waits in Receive .* rank 1 waits in Receive"):
        played(pipeline(["B00 F00", "F01 B01"], {0: 0, 1: 1}, {"F": 1, "B": 2}))


@pytest.mark.parametrize(
    ("kind", "ranks", "stride", "seconds"),
    [
        ("AllGather", 2, 1, 80 / 10),  # half of it comes over one link
        ("ReduceScatter", 8, 1, 20 / 10),  # an eighth over each of seven
        ("AllReduce", 4, 2, 2 * 40 / 10),
        ("AllGather", 4, 8, 120 / 5),  # three quarters come from other servers
        ("AllGather", 16, 1, 10 / 5 + 20 / 10),  # a sixteenth from the other server, then an eighth over each link
        ("AlltoAll", 4, 1, 40 / 10),
        ("AlltoAllV", 16, 1, 80 / 5),  # half of it leaves the server
        ("AllReduce", 1, 1, 0),
    ],
)
def test_a_collective_of_160_bytes(kind, ranks, stride, seconds):
    assert CardRates(link=10, network=5).collective_seconds(kind, 160, ranks, stride) == pytest.approx(seconds)


def test_the_default_chip_has_the_stated_rates_and_others_their_own_peaks():
    assert rates_of("Ascend910B1") == rates_of("910b2") == CardRates(354e12, 0.75, 0.45, 1.2e12, 15e-6, 20e9, 20e9)
    assert (rates_of("Ascend910B4").peak_flops, rates_of("Ascend910B4").memory) == (246e12, 0.6e12)


def halves(*shapes):
    return tuple(TensorType("bfloat16", shape) for shape in shapes)


def attention(name, q, k, layout, mode, before=2**31 - 1, after=0):
    return Kernel(name, halves(q, k, k), halves(q), (4, before, after, 0, layout, mode))


ROWS, PACKED = (2, 64, 4, 16), (128, 4, 16)
FULL_SQUARE = 2 * 4 * 2 * (2 * 64 * 64 * 16)
"""Two rows and four heads, each with two products of 64 x 64 x 16."""


@pytest.mark.parametrize(
    ("kernel", "flops"),
    [
        (Kernel("MatMul", halves((3, 5), (7, 5)), halves((3, 7))), 2 * 3 * 5 * 7 / 0.75),
        (Kernel("BatchMatMulExt", halves((4, 3, 5), (4, 5, 7)), halves((4, 3, 7))), 4 * 2 * 3 * 5 * 7 / 0.75),
        (Kernel("GroupedMatmul", halves((3, 5), (4, 5, 7)), halves((3, 7))), 2 * 3 * 5 * 7 / 0.75),
        (attention("FlashAttentionScore", ROWS, ROWS, 3, 0, after=2**31 - 1), FULL_SQUARE / 0.45),
        (attention("FlashAttentionScore", ROWS, ROWS, 3, 2), FULL_SQUARE / 2 / 0.45),
        (attention("FlashAttentionScore", (2, 4, 64, 16), (2, 1, 64, 16), 1, 0), FULL_SQUARE / 2 / 0.45),
        (attention("FlashAttentionScore", ROWS, ROWS, 3, 4, before=7), FULL_SQUARE / 8 / 0.45),
        (attention("FlashAttentionScoreGrad", PACKED, PACKED, 4, 3), 2.5 * FULL_SQUARE / 2 / 0.45),
    ],
)
def test_matrix_work(kernel, flops):
    (task,) = tasks_of([Launch(kernel)], 0, CardRates(peak_flops=1), row_tokens=64)
    assert (task.kind, task.seconds) == (Kind.MATRIX, pytest.approx(flops))


@pytest.mark.parametrize(
    ("kernel", "elements"),
    [
        (Kernel("NeverHeardOfIt", halves((10,), (3,)), halves((10,), (1,))), 24),
        (Kernel("Gather", halves((1000, 4), (2,)), halves((2, 4))), 18),
        (Kernel("Embedding", halves((2,), (1000, 4)), halves((2, 4))), 18),
        (Kernel("InplaceZero", halves((10,)), halves((10,))), 10),
        (Kernel("InplaceScatterSrc", halves((5, 1000), (5, 1), (5, 1)), halves((5, 1000))), 20),
        (Kernel("MatMul", halves((1, 5), (7, 5)), halves((1, 7))), 47),
    ],
)
def test_work_that_memory_limits(kernel, elements):
    (task,) = tasks_of([Launch(kernel)], 0, CardRates(memory=2), row_tokens=64)
    assert task.seconds == pytest.approx(elements)


@pytest.mark.parametrize(
    "kernel",
    [
        Kernel("AllGatherMatmul", halves((2, 5), (5, 5)), halves((8, 5), (8, 5)), (4,)),
        Kernel("MatmulReduceScatter", halves((8, 5), (5, 5)), halves((2, 5)), (4,)),
    ],
)
def test_a_fused_product_exposes_one_ranks_share_of_its_collective(kernel):
    """The product takes 2 x 8 x 5 x 5 = 400 s, and 20 of the 80 bytes cross each link."""
    rates = CardRates(peak_flops=1, matmul_efficiency=1, link=1)
    tasks = list(tasks_of([Launch(kernel, group="mp", ranks=(0, 1, 2, 3))], 0, rates, 64))
    assert played([tasks]) == (405, [{"matrix": 400, "exposed_communication": 5}])


def node(number, name, call, inputs, outputs):
    def side(types):
        return ", ".join(f"<{dtype}xDefaultFormat[const vector]{{{shape}}}>" for dtype, shape in types)

    return (
        f"  %{number}(x) = {call} primitive_attrs: {{visited: Bool(1)}}\n      : (<Tensor[Float32], (9)>) -> ()\n"
        f"      : ({side(inputs)}) -> ({side(outputs)})\n      # Fullname with scope: ({name})\n      # In file a.py\n"
    )


@pytest.fixture
def record():
    """A dry run's files, as MindSpore 2.9 writes them: two graphs with a branch between, and an evaluation."""
    square, product = ("Float32", "10, 10"), "Gradients/Default/net-Net/layers-CellList/3-Block/q-Linear/MatMul-op0"
    Path("execute_order").mkdir()
    Path("graph_build_0_0001.ir").write_text(
        node(1, product, "PrimFunc_MatMul(%para1, Tensor(value=\n[[1]\n [2]]), Bool(0))", [square] * 2, [square])
        + node(2, "Default/AllReduce-op0", "AllReduce(%1)", [square], [square])
        + node(3, "Default/Reshape-op0", "PrimFunc_Reshape(%2, (I64(100)))", [square], [("Float32", "100")])
        + "  Return(%4)\n      : (<Tuple[Tensor[Float32],Tensor[Bool]]>)\n      # Fullname with scope: (Return-op0)\n"
    )
    update = node(1, "Default/AdamW-op0", "PrimFunc_AdamW(%w, %m, %v, %v, %g, F32(0.9))", [square] * 5, [square] * 3)
    Path("graph_build_4_0002.ir").write_text(update)
    Path("graph_build_6_0003.ir").write_text(node(1, "Default/Neg-op0", "PrimFunc_Neg(%x)", [square], [square]))
    rows = [
        ("Default/Cast-op0", 0, 4000000000, "", ""),
        (product, 0, 0, "", ""),
        ("Default/StreamSend-op0", 0, 0, 5, ""),
        ("Default/StreamRecv-op0", 2, 0, 5, ""),
        ("Default/AllReduce-op0", 2, 0, "", "pair"),
        ("Default/Reshape-op0", 0, 0, "", ""),
        ("Default/AdamW-op0", 0, 4, "", ""),
        ("Default/Neg-op0", 0, 6, "", ""),
    ]
    Path("execute_order/execute_order.csv").write_text(
        "index,node_name,logic_id,stream_id,node_info,event_id,group\n"
        + "".join(
            f'"{index}","{name}","4294967295","{stream}","@kernel_graph{graph}:x{{\\"a\\",\n[1]\n}}","{event}","{group}"\n'
            for index, (name, stream, graph, event, group) in enumerate(rows, 1)
        )
    )
    Path("execute_order/comm_execute_order.csv").write_text('index,group,comm_rank,src_rank,dest_rank\n5,pair,"0 2",,')
    return Path()


def test_a_record_is_simulated_and_traced(record):
    """The product has 2,000 operations, the AllReduce sends 400 bytes, and the update moves seven tensors of 400."""
    rates = CardRates(peak_flops=100, matmul_efficiency=1, memory=100, launch_seconds=1, link=50)
    seconds, ranks = simulate_records({0: record}, rates, 64, Path("trace.json"), evaluates=True)
    assert seconds == pytest.approx(1 + 20 + 8 + 1 + 28) and ranks[0]["host_waits"] == 1
    assert ranks[0]["seconds"] == pytest.approx(dict(zip(PARTS, (20, 28, 8, 1, 1, 0))))
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = {each["name"]: (tracks[each["tid"]], each["ts"], each["dur"]) for each in events if each["ph"] == "X"}
    assert slices == {
        "MatMul": ("Stream 0", 1e6, 20e6),
        "AllReduce": ("Stream 2", 21e6, 8e6),
        "Switch": ("Host", 3e6, 26e6),
        "AdamW": ("Stream 0", 30e6, 28e6),
    }
    assert next(each["args"] for each in events if each["name"] == "MatMul") == {"in": "gradient of net.layers.3.q"}


def test_a_kernel_that_no_graph_has_is_not_taken_for_free(record):
    Path("graph_build_4_0002.ir").write_text("")
    with pytest.raises(MindtrainError, match="has the kernel Default/AdamW-op0"):
        list(read_launches(record))
