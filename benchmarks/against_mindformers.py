"""Compiles one recipe for Ascend with MindFormers' trainer and with ours, and compares the two steps.

    python benchmarks/against_mindformers.py [moe|dense]

The job is Qwen3-30B-A3B or Qwen3-8B cut to 4 layers, on dp 2 x mp 2 x pp 2, with 2 micro-batches of 4,096 tokens.
Each stage's first rank runs alone, from raw records and random weights to the end of a first step in MindSpore's
dry run. Nothing is computed, so that time is the host's. It is the median of three rounds, as whichever side runs
first reads the libraries from a cold disk. All other figures are planned or counted.
"""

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
RANKS, ROUNDS, CHIP, FIRST_STEP = (0, 4), 3, "Ascend910B1", "first step ended at"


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
        "train_dataset.data_loader.data_files": str(folder / "data.json"),
        "train_dataset.num_parallel_workers": 1,
        "runner_config": {"epochs": 1, "batch_size": 1},
        "callbacks": [{"type": "MFLossMonitor"}],
        "context.ascend_config": {},
        "parallel.enable_alltoall": False,
        "parallel_config": {"data_parallel": 2, "model_parallel": 2, "pipeline_stage": 2, "micro_batch_num": 2},
        "parallel_config.use_seq_parallel": True,
        "recompute_config.recompute": False,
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

    job = prepare_job(load_recipe(recipe), 8)
    job.require_everything()
    rank, _ = start_device(job.recipe, job.layout)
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
    mindformers.build_context(config)
    mindformers.Trainer(config, callbacks=[AfterFirstStep()]).train()


def measure(side: str, recipe: Path, rank: int) -> dict[str, float]:
    from mindtrain.rehearsal.card.toolkit import compiler_environment
    from mindtrain.rehearsal.cost import count_graph, read_compiler_log
    from mindtrain.rehearsal.graph import RankGraph

    folder = recipe.parent
    graph = folder / f"{side}_{rank}.mindir"
    dry_run = {"MS_SIMULATION_LEVEL": "1", "RANK_SIZE": "8", "RANK_ID": str(rank), "GLOG_v": "2"}
    environment = (
        compiler_environment()
        | dry_run
        | {"LOG_MF_PATH": str(folder), "HF_DATASETS_CACHE": str(folder / f"{side}_{rank}")}
    )
    command = [sys.executable, os.path.abspath(__file__), side, str(recipe), str(graph)]
    started = time.time()
    log = subprocess.run(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    if FIRST_STEP not in log:
        sys.exit(f"{side} did not take a step:\n{log[-4000:]}")
    counted = count_graph(RankGraph(graph))
    return {
        "Planned peak memory, MiB": read_compiler_log(log)["peak_memory_mib"],
        "Collective output, MiB": sum(each["output_mib"] for each in counted["collectives"].values()),
        "Non-matmul output, MiB": counted["non_matmul_output_mib"],
        "Operators a step": counted["operators"],
        "Matmul work, TFLOP": counted["matmul_tflop"],
        "Flash attention calls": sum(calls for name, calls in counted["fused_kernels"].items() if "Flash" in name),
        "Time to first step, s": float(log.split(FIRST_STEP)[1].split()[0]) - started,
        "The same in processor time, s": float(log.split(FIRST_STEP)[1].split()[1]),
    }


def main(name: str = "moe") -> None:
    runs: dict[tuple[str, int], list[dict[str, float]]] = defaultdict(list)
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:  # a new one, so that no round finds prepared data
            recipe = write_job(name, Path(folder))
            # In turns, so that a change in the machine's pace falls on both.
            for rank, side in itertools.product(RANKS, SIDES):
                runs[side, rank].append(measure(side, recipe, rank))
    print(f"{'Worse stage':<30}{'mindtrain':>12}{'MindFormers':>14}{'Ratio':>8}")
    for row in runs["mindtrain", RANKS[0]][0]:
        own, other = (max(statistics.median(run[row] for run in runs[side, rank]) for rank in RANKS) for side in SIDES)
        print(f"{row:<30}{own:>12,.2f}{other:>14,.2f}{own / other:>8.3f}")


SIDES = {"mindtrain": step_with_mindtrain, "mindformers": step_with_mindformers}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in SIDES:
        import mindspore

        mindspore.runtime.dispatch_threads_num(2)  # with one, the dry run never returns from a branch
        SIDES[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
    else:
        main(*sys.argv[1:])
