"""Compiles one recipe for Ascend with MindFormers' trainer and with ours, and compares the two steps.

    python benchmarks/against_mindformers.py [moe|dense] [--side SIDE] [--rounds N] [--keep FOLDER]

The job is Qwen3-30B-A3B or Qwen3-8B cut to 4 layers, on dp 2 x mp 2 x pp 2, with 2 micro-batches of 4,096 tokens.
Each stage's first rank runs alone, from raw records and random weights to the end of a first step in MindSpore's
dry run. Nothing is computed, so that time is the host's. It is the median of three rounds, as whichever side runs
first reads the libraries from a cold disk, and the first round also saves graphs. The step's time is an estimate,
from the simulation that `mindtrain rehearse` runs. All other figures are planned or counted.

--keep leaves the first round's files and traces in a folder. With --side, the other side's figures come from there.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import yaml

JOBS = {"moe": "qwen3_moe/finetune_30b_a3b", "dense": "qwen3/finetune_8b"}
SIZES = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")
RANKS, DEVICES, ROW_TOKENS, CHIP, FIRST_STEP = (0, 4), 8, 4096, "Ascend910B1", "first step ended at"


def write_job(name: str, folder: Path) -> Path:
    """Write a recipe that both trainers take, with its data, tokenizer and config.json."""
    from mindtrain.config.files import SHIPPED, find_recipe, read_recipe
    from mindtrain.config.overrides import apply_override
    from mindtrain.data.tokenizers.classes import ByteTokenizer

    recipe = read_recipe(find_recipe(JOBS[name]))
    settings, family = recipe["model"]["model_config"], "Qwen3Moe" if name == "moe" else "Qwen3"
    settings |= recipe["model"].pop("fallback_config")
    published = {key: settings.pop(key) for key in (*SIZES, "rope_theta", "num_hidden_layers", "type")}
    published |= {"num_hidden_layers": 4, "architectures": [f"{family}ForCausalLM"], "tie_word_embeddings": False}
    published |= {"model_type": "qwen3_moe" if name == "moe" else "qwen3", "max_position_embeddings": 40960}
    settings.pop("pp_interleave_num", None)
    del published["type"], recipe["predict_template"], recipe["train_dataset"]["data_loader"]["handler"][0]["template"]
    tokenizer = ByteTokenizer().load()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder / "model")
    (folder / "model" / "config.json").write_text(json.dumps(published))
    records = (SHIPPED / "data" / "train.jsonl").read_text().splitlines()[:48]  # five rows: one step
    (folder / "data.json").write_text(f"[{','.join(records)}]")
    changes = {
        "run_mode": "train",
        "auto_trans_ckpt": False,
        "pretrained_model_dir": str(folder / "model"),
        "output_dir": str(folder / "output"),
        "model.model_config.params_dtype": "float32",  # MindFormers updates weights in this dtype; we always do
        "model.model_config.offset": 0,
        "train_dataset.data_loader.data_files": str(folder / "data.json"),
        "train_dataset.num_parallel_workers": 1,
        "runner_config": {"epochs": 1, "batch_size": 1},
        "callbacks": [{"type": "MFLossMonitor"}],
        "context.ascend_config": {},
        "parallel.enable_alltoall": False,
        "parallel.dataset_strategy": [[2, 1], [2, 1], [2, 1], [2, 1], [2, 1, 1, 1]],
        "parallel_config": {"data_parallel": 2, "model_parallel": 2, "pipeline_stage": 2, "micro_batch_num": 2},
        "parallel_config.use_seq_parallel": True,
        "recompute_config.recompute": False,
        "recompute_config.select_recompute": False,
        "recompute_config.mp_comm_recompute": False,
    }
    for key, value in changes.items():
        apply_override(recipe, key, value)
    recipe["train_dataset_task"]["dataset_config"] = recipe["train_dataset"]
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(recipe))))
    return path


def step_with_mindtrain(recipe: str, graph: Path) -> None:
    from mindtrain import internals
    from mindtrain.config.recipe import load_recipe
    from mindtrain.parallel.device import start_device
    from mindtrain.training.engine import Engine
    from mindtrain.training.job import prepare_job

    job = prepare_job(load_recipe(recipe), DEVICES)
    job.require_everything()
    rank, _ = start_device(job.recipe, job.layout, chip=CHIP)
    engine = Engine(job, rank, job.kernels(CHIP))
    engine.compile(range(1)).load_weights(job.weights)
    engine.train(None).asnumpy()
    print(FIRST_STEP, time.time(), time.process_time(), flush=True)
    graph.write_bytes(internals.compiled_graph(engine.graph))


def step_with_mindformers(recipe: str, graph: Path) -> None:
    import mindformers
    from mindspore.graph.api import _cell_graph_executor as executor
    from mindspore.train import Callback

    compiled, original = [], executor.compile

    def noting(cell, *arguments, **options):
        result = original(cell, *arguments, **options)
        if cell.training:
            compiled.append((cell, result[0]))
        return result

    class AfterFirstStep(Callback):
        def on_train_step_end(self, run_context):
            run_context.original_args().net_outputs[0].asnumpy()
            print(FIRST_STEP, time.time(), time.process_time(), flush=True)
            graph.write_bytes(executor._get_func_graph_proto(*compiled[-1], "mind_ir"))
            run_context.request_stop()

    executor.compile = noting
    config = mindformers.MindFormerConfig(recipe)
    # MindFormers hands these to MindSpore, which then passes over the variables.
    config.context.save_graphs = int(os.environ.get("MS_DEV_SAVE_GRAPHS", 0))
    config.context.save_graphs_path = os.environ["MS_DEV_SAVE_GRAPHS_PATH"]
    mindformers.build_context(config)
    mindformers.Trainer(config, callbacks=[AfterFirstStep()]).train()


def take_step(side: str, recipe: Path, rank: int, saves_graphs: bool) -> None:
    """Leave a rank's log, graph and times beside the recipe."""
    from mindtrain.rehearsal.card.toolkit import compiler_environment
    from mindtrain.rehearsal.timeline.recording import FINAL_GRAPHS, rank_folder, remove_files, saving_final_graphs

    folder, stem = recipe.parent, recipe.parent / f"{side}_{rank}"
    environment = compiler_environment() | {
        "MS_SIMULATION_LEVEL": "1",
        "RANK_SIZE": str(DEVICES),
        "RANK_ID": str(rank),
        "GLOG_v": "2",
        "LOG_MF_PATH": str(folder),
        "HF_DATASETS_CACHE": str(stem),
        "MS_DEV_SAVE_GRAPHS_PATH": str(folder / side),
    }
    command = [sys.executable, os.path.abspath(__file__), side, str(recipe), str(stem.with_suffix(".mindir"))]
    record = rank_folder(folder / side, rank, DEVICES)
    remove_files(record, FINAL_GRAPHS)
    with saving_final_graphs(record) if saves_graphs else contextlib.nullcontext({}) as saving:
        started = time.time()
        log = subprocess.run(
            command, env=environment | saving, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout
    if FIRST_STEP not in log:
        sys.exit(f"{side} did not take a step:\n{log[-4000:]}")
    ended, processor = map(float, log.split(FIRST_STEP)[1].split()[:2])
    stem.with_suffix(".log").write_text(log)
    stem.with_suffix(".json").write_text(json.dumps([ended - started, processor]))


def rank_figures(side: str, folder: Path, rank: int) -> dict[str, float]:
    from mindtrain.rehearsal.cost import count_graph, read_compiler_log
    from mindtrain.rehearsal.graph import RankGraph

    stem = folder / f"{side}_{rank}"
    counted = count_graph(RankGraph(stem.with_suffix(".mindir")))
    elapsed, processor = json.loads(stem.with_suffix(".json").read_text())
    return {
        "Planned peak memory, MiB": read_compiler_log(stem.with_suffix(".log").read_text())["peak_memory_mib"],
        "Collective output, MiB": sum(each["output_mib"] for each in counted["collectives"].values()),
        "Non-matmul output, MiB": counted["non_matmul_output_mib"],
        "Operators a step": counted["operators"],
        "Matmul work, TFLOP": counted["matmul_tflop"],
        "Flash attention calls": sum(calls for name, calls in counted["fused_kernels"].items() if "Flash" in name),
        "Time to first step, s": elapsed,
        "The same in processor time, s": processor,
    }


def estimated_times(side: str, folder: Path) -> dict[str, float]:
    """Simulate both stages together. The parts are those of the last stage, which has the most work."""
    from mindtrain.rehearsal.timeline.estimate import simulate_records
    from mindtrain.rehearsal.timeline.recording import rank_folder
    from mindtrain.training.card_rates import rates_of

    records = {rank: rank_folder(folder / side, rank, DEVICES) for rank in RANKS}
    seconds, stages = simulate_records(records, rates_of(CHIP), ROW_TOKENS, folder / f"{side}_timeline.json")
    parts = {f"  {part.replace('_', ' ')}": 1e3 * share for part, share in stages[RANKS[-1]]["seconds"].items()}
    return {"Estimated step time, ms": 1e3 * seconds} | parts


def main(name: str, side: str | None, rounds: int, keep: Path | None) -> None:
    running = [side] if side else list(SIDES)
    runs: dict[tuple[str, int], list[dict[str, float]]] = defaultdict(list)
    estimates = {}
    for number in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:  # a new one, so that no round finds prepared data
            folder = keep.resolve() if keep and number == 0 else Path(scratch)
            recipe = write_job(name, folder)
            # In turns, so that a change in the machine's pace falls on both.
            for rank, each in itertools.product(RANKS, running):
                take_step(each, recipe, rank, saves_graphs=number == 0)
            for each in SIDES:
                if all((folder / f"{each}_{rank}.json").exists() for rank in RANKS):
                    for rank in RANKS:
                        runs[each, rank].append(rank_figures(each, folder, rank))
                    if number == 0:
                        estimates[each] = estimated_times(each, folder)
    columns = [
        {
            row: max(statistics.median(run[row] for run in runs[each, rank]) for rank in RANKS)
            for row in runs[each, RANKS[0]][0]
        }
        | estimates[each]
        for each in estimates
    ]
    print(f"{'Worse stage':<30}" + "".join(f"{each:>14}" for each in estimates) + f"{'Ratio':>8}" * (len(columns) > 1))
    for row in columns[0]:
        own, *other = values = [column[row] for column in columns]
        ratio = f"{own / other[0]:>8.3f}" if any(other) else ""
        print(f"{row:<30}" + "".join(f"{value:>14,.2f}" for value in values) + ratio)


SIDES = {"mindtrain": step_with_mindtrain, "mindformers": step_with_mindformers}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in SIDES:
        import mindspore

        mindspore.runtime.dispatch_threads_num(2)  # with one, the dry run never returns from a branch
        SIDES[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("name", nargs="?", choices=JOBS, default="moe")
        parser.add_argument("--side", choices=SIDES, help="compile only this one")
        parser.add_argument("--rounds", type=int, default=3)
        parser.add_argument("--keep", type=Path, metavar="FOLDER")
        main(**vars(parser.parse_args()))
