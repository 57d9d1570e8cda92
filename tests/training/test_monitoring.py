"""Profiles, throughput, expert load, TensorBoard events and the report."""

import csv
import html.parser
import json
import re
import struct
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import metrics, random_samples, ready_job, save_recipe, small_recipe, torch_model
from mindspore.profiler.analysis.viewer.ascend_kernel_details_viewer import AscendKernelDetailsViewer
from mindspore.profiler.common.file_manager import FileManager
from mindspore.profiler.common.log import ProfilerLogger
from mindspore.profiler.common.path_manager import PathManager, ProfilerPathErrorException
from tensorboardX.proto.event_pb2 import Event
from torch.utils.flop_counter import FlopCounterMode

from mindtrain.cli import main
from mindtrain.layers.base import flops_of
from mindtrain.report import charts
from mindtrain.report.runs import read_run
from mindtrain.report.series import Points
from mindtrain.training.operator_times import read_operators
from mindtrain.training.profiling import profile_problems
from mindtrain.training.throughput import quoted_peak

SAMPLES = random_samples([9, 16, 5, 12] * 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Six steps of a mixture of experts, with steps 3 and 4 profiled and an evaluation right after them."""
    folder = tmp_path_factory.mktemp("run")
    reference = torch_model("qwen3_moe", folder / "model", router_aux_loss_coef=0.01)
    overrides = {
        "runner_config.batch_size": 2,
        "profile": True,
        "profile_start_step": 3,
        "profile_stop_step": 4,
        "profile_memory": True,
        "profile_communication": True,
        "auto_tune": True,
        "peak_tflops": 0.5,
        "do_eval": True,
        "eval_step_interval": 4,
        "eval_dataset.data_loader": {"type": "HFDataLoader", "path": "json", "data_files": str(folder / "data.jsonl")},
    }
    assert main(["run", "--config", save_recipe(small_recipe(folder, SAMPLES, overrides), folder / "r.yaml")]) == 0
    return folder / "output", reference


def traced(output, operator):
    (trace,) = Path(output).glob("profile/rank_0/*/ASCEND_PROFILER_OUTPUT/trace_view.json")
    return sum(bool(re.search(rf"/{operator}-op\d+$", event["name"])) for event in json.loads(trace.read_text()))


def test_the_trace_holds_the_chosen_steps_and_no_others(run):
    """A step updates each weight once. It routes each of two sparse layers once, as an evaluation batch would."""
    output, _ = run
    weights = len(list(ready_job(str(output / "resolved_recipe.yaml")).meta_model.get_parameters()))
    assert traced(output, "AdamWeightDecay") == 2 * weights and traced(output, "TopK") == 2 * 2
    summary = json.loads((output / "profile/rank_0/operators.json").read_text())
    assert {row["type"]: row["calls"] for row in summary["operators"]}["AdamWeightDecay"] == 2 * weights
    assert (summary["first_step"], summary["last_step"]) == (3, 4)
    assert list(output.glob("profile/rank_0/*/FRAMEWORK/*memory_record*"))
    (metadata,) = output.glob("profile/rank_0/*_ascend_ms/profiler_metadata.json")
    assert json.loads(metadata.read_text())["distributed_args"]["world_size"] == 1


def test_a_profile_from_start_up_ends_with_the_run_and_prints_its_table(tmp_path, capsys):
    overrides = {"profile": True, "init_start_profile": True, "profile_output": "apart", "runner_config.batch_size": 4}
    recipe = save_recipe(small_recipe(tmp_path, SAMPLES, overrides))
    assert main(["run", "--config", recipe]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Top operators of steps 1 to 3, .*\nOperator +Calls +Total ms +Share\n\w+ +\d", printed)
    assert traced("apart", "AdamWeightDecay") == 3 * len(list(ready_job(recipe).meta_model.get_parameters()))
    for key, value in (("profile_start_step", "4"), ("profile_start_step", "11"), ("profile_rank_ids", "[1]")):
        assert main(["run", "--config", recipe, f"--{key}", value]) == 2
        assert capsys.readouterr().err.startswith(f"error: {key}: ")


@pytest.mark.parametrize("name", ["lr=3e-4", "run+1", "café", "实验 1_a-b.c~"])
def test_a_folder_that_the_profiler_would_refuse_is_refused_before_the_run(tmp_path, name):
    job = ready_job(small_recipe(tmp_path, SAMPLES, {"profile": True, "output_dir": name}))
    try:
        PathManager.check_input_directory_path(str(tmp_path / name))
    except ProfilerPathErrorException:
        assert profile_problems(job)[0].startswith("profile_output: MindSpore's profiler cannot write to")
    else:
        assert not profile_problems(job)


OP_SUMMARY_COLUMNS = (
    "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,Task Start Time(us),Task Duration(us),"
    "Task Wait Time(us),Block Dim,Mix Block Dim,HF32 Eligible,Input Shapes,Input Data Types,Input Formats,"
    "Output Shapes,Output Data Types,Output Formats,Context ID"
)
LAUNCHES = [
    ("aclnnMm_MatMulCommon_MatMulV2", "MatMulV2", "AI_CORE", 1500),
    ("aclnnMatmul_MatMulCommon_MatMulV2", "MatMulV2", "AI_CORE", 500),
    ("Default/network/Add-op12", "Add", "AI_VECTOR_CORE", 250.5),
    ("Default/network/Add-op13", "Add", "AI_VECTOR_CORE", "N/A"),
    ("hcom_allReduce__503_0_1", "hcom_allReduce_", "COMMUNICATION", 700),
    ("AivKernel", "AivKernel", "COMMUNICATION", 690),
    ("hcom_allReduce__503_1_1", "hcom_allReduce_", "COMMUNICATION", 300),
    ("allreduceAicpuKernel", "allreduceAicpuKernel", "AI_CPU", 290),
]


@pytest.mark.parametrize("level", [0, 1])
def test_ascends_kernel_launches_are_added_up_by_type(tmp_path, request, level):
    """MindSpore's own viewer turns a table of msprof's shape into the one that we read."""
    with open("op_summary_1.csv", "w", newline="") as file:
        table = csv.DictWriter(file, OP_SUMMARY_COLUMNS.split(","), restval="N/A")
        table.writeheader()
        for start, (name, kind, core, duration) in enumerate(LAUNCHES):
            timed = {"Op Name": name, "Task Start Time(us)": f"{start}.000\t", "Task Duration(us)": duration}
            table.writerow(timed | ({"OP Type": kind, "Task Type": core, "Input Shapes": '"8,4;4,2"'} if level else {}))
    Path("op_summary_1.csv").chmod(0o640)
    summary, headers = FileManager.read_csv_file_as_numpy("op_summary_1.csv", extern_headers=["Step ID"])
    node = SimpleNamespace(name="Kernel::KernelLaunch::Default/network/MatMulExt-op3", ts=0)
    kernels = {0: [SimpleNamespace(name=LAUNCHES[0][0], ts="0.000", parent=node)]}
    trace = SimpleNamespace(hardware_op_event=kernels, get_step_id_time_dict=lambda: {"3": (0, 9)})
    (output := tmp_path / "ASCEND_PROFILER_OUTPUT").mkdir()
    request.addfinalizer(ProfilerLogger.destroy)
    AscendKernelDetailsViewer(
        ascend_profiler_output_path=str(output),
        ascend_ms_dir=str(tmp_path),
        is_set_schedule=True,
        jit_level="O0",
        profiler_level=f"Level{level}",
        activities=["CPU", "NPU"],
    ).save({"op_summary": summary, "op_summary_headers": headers, "trace_view_container": trace})
    with (output / "kernel_details.csv").open("r+") as file:
        assert f"{node.name}/aclnnMm" in file.read()
        file.write("3,0,7,2,a line that was cut")
    totals = [(found.type, found.calls, found.milliseconds) for found in read_operators(tmp_path, on_ascend=True)]
    assert totals == [("MatMulV2", 2, 2.0), ("hcom_allReduce_", 2, 1.0), ("Add", 1, 0.2505)]


def torch_flops(model, length):
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None]).logits.sum().backward()
    rotary = sum(sum(counts.values()) for name, counts in counter.get_flop_counts().items() if "rotary" in name)
    return counter.get_total_flops() - rotary


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_model_flops_are_what_torch_counts(tmp_path, family):
    reference = torch_model(family, tmp_path / "model")
    flops = flops_of(ready_job(small_recipe(tmp_path, SAMPLES)).meta_model.backbone)
    assert 16 * flops.per_token == pytest.approx(torch_flops(reference, 16), rel=1e-9)


def test_throughput_counts_real_tokens(run):
    output, reference = run
    step = metrics(output)[1]
    assert step["tokens_per_second"] == pytest.approx((5 + 12) / step["step_seconds"])
    assert step["mfu"] == pytest.approx(step["tokens_per_second"] * torch_flops(reference, 16) / 16 / 0.5e12)
    assert quoted_peak("Ascend910B3") != quoted_peak("Ascend910B") and quoted_peak("Ascend310P") is None


def test_expert_load_is_what_transformers_routes(run):
    output, reference = run
    expected = np.zeros((2, 6))
    for sample in SAMPLES[:2]:
        ids = torch.tensor([sample["input_ids"]])
        for layer, logits in enumerate(reference.model(ids, output_router_logits=True).router_logits):
            chosen = logits.topk(2).indices.flatten()
            expected[layer] += np.bincount(chosen, minlength=6) / len(chosen) * 6 / 2
    first, second, *_ = metrics(output)
    assert list(first["expert_load"]) == ["0", "2"] and "expert_load" not in second
    np.testing.assert_allclose(list(first["expert_load"].values()), expected, atol=1e-3)
    assert first["expert_load_max"] == pytest.approx(expected.max(), rel=1e-5)


def test_tensorboard_has_each_steps_numbers(run):
    (file,) = run[0].glob("tensorboard/*/events.out.tfevents.*")
    data, logged = file.read_bytes(), {}
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    first = {"step": 0} | json.loads((run[0] / "first_evaluation.json").read_text())
    for name in ("loss", "lr", "grad_norm", "mfu", "eval_loss", "expert_load_max"):
        expected = {(name, step["step"]): step[name] for step in (first, *metrics(run[0])) if name in step}
        assert expected and {key: logged[key] for key in logged if key[0] == name} == pytest.approx(expected)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def lines_of(self, title):
        start = next(i for i, (_, found) in enumerate(self.tags) if found.get("aria-label") == f"{title}, by step")
        stop = next(i for i, (tag, _) in enumerate(self.tags) if i > start and tag in ("div", "script"))
        return [found["d"] for tag, found in self.tags[start:stop] if tag == "path"]


def test_the_report_overlays_runs_loads_nothing_and_keeps_text_as_text(run):
    markup = "<img src=x onerror='alert(1)'>"
    (other := Path(markup)).mkdir()
    steps = [{"step": step, "loss": loss, markup: step} for step, loss in enumerate([4, 3, None, 1], 1)]
    (other / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps) + '{"step": 5, "lo')
    (other / "resolved_recipe.yaml").write_text(json.dumps({"seed": f"</script>{markup}"}))
    assert main(["report", str(run[0]), str(other), "--output", "page.html"]) == 0

    page = Page("page.html")
    titles = {"Learning rate", "Gradient norm", "Tokens a second", "Model FLOP utilisation", "Evaluation loss"}
    assert titles | {markup, f"</script>{markup}", "rank 0, steps 3 to 4", "MatMul"} <= set(page.texts)
    assert not any(tag == "img" or {"src", "href"} & found.keys() for tag, found in page.tags)
    assert sum(tag == "rect" for tag, _ in page.tags) == 2 * 6 and "1 line(s) of metrics.jsonl" in " ".join(page.texts)
    ours, theirs, evaluated = page.lines_of("Loss")
    assert re.sub(r"[^ML]", "", evaluated) == "MLL" and evaluated.startswith(f"M{charts.LEFT}.0 ")
    assert re.sub(r"[^ML]", "", ours) == "MLLLLL" and re.sub(r"[^ML]", "", theirs) == "MLM"
    heights = [float(y) for y in re.findall(r" ([\d.]+)", theirs)]
    assert heights[2] - heights[1] == pytest.approx(2 * (heights[1] - heights[0]), abs=0.3) and heights[1] > heights[0]


def test_the_report_names_the_model_and_says_how_the_run_ended(run):
    assert main(["report", str(run[0]), "-o", "page.html"]) == 0
    said = {str(run[0].with_name("model")), "Qwen3Moe family · task causal_lm · no LoRA", "Finished", "at step 6 of 6."}
    assert said <= set(Page("page.html").texts)


def write_run(number, steps, outcome=None):
    lines = [{"step": step, "loss": 2} | ({} if step % 2 else {"eval_loss": 3}) for step in range(1, steps + 1)]
    Path(f"metrics{number}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if outcome:
        Path(f"outcome{number}.json").write_text(json.dumps({"step": 0, "total_steps": 1000} | outcome))


@pytest.mark.parametrize(
    ("number", "steps", "outcome", "said"),
    [
        ("", 3, {"state": "running"}, {"Still running, or killed", "at step 3 of 1,000."}),
        (".1", 3, {"state": "running"}, {"Killed", "at step 3 of 1,000."}),
        ("", 0, {"state": "failed", "reason": "<b>No.</b>"}, {"Failed", "at step 0 of 1,000. <b>No.</b>"}),
        (".2", 3, {"state": "stopped", "step": 3, "reason": "SIGTERM."}, {"Stopped", "at step 3 of 1,000. SIGTERM."}),
        ("", 3, None, {"The folder does not say how the run ended.", "old/model", "Qwen3 family"}),
    ],
)
def test_each_ending_is_reported_from_the_runs_own_files(number, steps, outcome, said):
    write_run("", 9, outcome and {"state": "finished"})
    write_run(number, steps, outcome)
    model = {"model_config": {"type": "Qwen3Config"}}
    Path("resolved_recipe.yaml").write_text(json.dumps({"pretrained_model_dir": "old/model", "model": model}))
    assert main(["report", f"metrics{number}.jsonl"]) == 0 and said <= set(Page("report.html").texts)


def test_the_report_gives_an_adapters_rank():
    write_run("", 3)
    Path("model_sizes.json").write_text(json.dumps({"model": {"family": "Llama", "task": "dpo", "lora_rank": 4}}))
    assert main(["report", "."]) == 0 and "Llama family · task dpo · LoRA of rank 4" in Page("report.html").texts


def test_samples_are_those_of_this_runs_evaluations_and_stay_text():
    best = {"figure": "eval_loss", "value": 1.5, "step": 4}
    write_run("", 200, {"state": "stopped_early", "step": 200, "best": best})
    Path("first_evaluation.json").write_text('{"eval_loss": 4}')
    Path("samples").mkdir()
    for step in range(0, 300, 2):
        line = {"prompt": "<img src=x>", "answer": f"<img {step}>", "finish_reason": "stop", "reference": "<img>"}
        Path(f"samples/step_{step}.jsonl").write_text(json.dumps(line) + "\n" if step != 18 else "{")
    assert main(["report", "."]) == 0
    page = Page("report.html")
    shown = [text for text in page.texts if text.startswith("<img")]
    assert shown[:5] == ["<img src=x>", "<img 0>", "<img 4>", "<img 200>", "<img>"] and len(shown) == 14
    assert {"Before training", "Step 4, the best", ".: step_18.jsonl could not be read."} <= set(page.texts)
    assert "at step 200 of 1,000. The best eval_loss, 1.5, was at step 4." in page.texts
    assert "img" not in dict(page.tags)
    write_run(".1", 2)
    Path("samples.1").mkdir()
    Path("samples.1/step_2.jsonl").write_text('{"prompt": "<img then>", "answer": "<img earlier>"}')
    assert main(["report", "metrics.1.jsonl"]) == 0
    assert [text for text in Page("report.html").texts if text.startswith("<img")] == ["<img then>", "<img earlier>"]


def test_a_long_run_is_drawn_in_few_points_and_keeps_its_spike():
    steps = np.arange(1, 100_001)
    drawn = charts.chart("Loss", {0: Points(steps, np.where(steps == 31_234, 9.0, 1.0))})
    levels = {text: y for y, text in drawn.y_ticks}
    top = min(float(point.split(",")[1]) for point in drawn.lines[0].band.split())
    assert len(drawn.lines[0].readings) <= 1000 and top == pytest.approx((levels["8"] + levels["10"]) / 2, abs=0.2)


def test_steps_may_jump_go_back_and_repeat():
    lines = [(0, 7), (1, 6), (2, 5), (10, 4), (2, 3), (3, None), (10**30, 1)]
    Path("metrics.jsonl").write_text("".join(json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in lines))
    steps, losses = read_run(Path()).points("loss")
    assert steps.tolist() == [0, 1, 2, 3, 10] and np.array_equal(losses, [7, 6, 3, np.nan, 4], equal_nan=True)


def test_a_run_is_held_in_little_more_than_a_float_a_value():
    line = dict.fromkeys(("loss", "lr", "grad_norm", "tokens"), 0.5)
    Path("metrics.jsonl").write_text("".join(json.dumps({"step": step} | line) + "\n" for step in range(1, 5001)))
    tracemalloc.start()
    read_run(Path())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 8 * 4 * 5000


@pytest.mark.parametrize("words", ["absent", "empty", "good --output good/metrics.jsonl"])
def test_what_cannot_be_reported_is_one_error(words, capsys):
    for folder, text in (("empty", ""), ("good", '{"step": 1, "loss": 2}\n')):
        Path(folder).mkdir()
        Path(folder, "metrics.jsonl").write_text(text)
    assert main(["report", *words.split()]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1 and metrics("good") == [{"step": 1, "loss": 2}]
    assert main(["report", "good"]) == 0 and Page("good/report.html").lines_of("Loss")
