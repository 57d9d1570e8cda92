"""Compares the estimate of `check` for a CPU job with the peak resident memory of its run.

    python benchmarks/cpu_memory.py [NAME ...]

The estimate was fitted to FITTED. HELD_OUT is kept out of any fitting. It exits with 1 if an estimate is more than
25% off, or if the figure by which `run` refuses a job is above what the job took.
smollm2 needs 10 GiB, and no other job more than 7.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

TOLERANCE = 0.25
STEPS = 2


def decoder(kind: str, vocabulary: int, width: int, layers: int, **others: object) -> dict[str, object]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    return {"type": kind, **sizes, **heads, "intermediate_size": 3 * width, **others}


def sparse(experts: int, choices: int, expert_width: int, width: int, layers: int) -> dict[str, object]:
    routing = {"num_experts": experts, "num_experts_per_tok": choices, "moe_intermediate_size": expert_width}
    return decoder("qwen3_moe", 2000, width, layers, **routing)


def made_up(model: dict[str, object], length: int, rows: int = 1, accumulate: int = 1, **keys: object) -> dict:
    """Return a recipe that runs random weights on random tokens."""
    return {
        "run_mode": "train",
        "context": {"device_target": "CPU"},
        "model": {"model_config": model | {"seq_length": length}},
        "runner_config": {"batch_size": rows, "gradient_accumulation_steps": accumulate},
        "runner_wrapper": {"type": "MFTrainOneStepCell", "use_clip_grad": True},
        "lr_schedule": {"type": "constant", "learning_rate": 1e-4},
        "callbacks": [{"type": "CheckpointMonitor"}],
        **keys,
    }


def shipped(name: str, samples: int | None = None, **keys: object) -> dict:
    data = {"train_dataset": {"data_loader": {"num_samples": samples}}} if samples else {}
    return {"base_config": name, "context": {"device_target": "CPU"}, **data, **keys}


def sized(**sizes: object) -> dict:
    return {"model_config": sizes}


SMOLLM2 = "llama/finetune_smollm2_135m"
BLOOM = {"type": "bloom", "vocab_size": 30000, "hidden_size": 512, "num_layers": 6, "num_heads": 8}
FITTED = {
    "tiny": shipped("llama/tiny", 8),
    "deep": made_up(decoder("llama", 300, 128, 24), 32),
    "wide": made_up(decoder("llama", 300, 1536, 3), 32),
    "wide_accumulating": made_up(decoder("llama", 300, 1536, 3), 32, accumulate=2),
    "large_table": made_up(decoder("llama", 100000, 512, 1), 32),
    "large_logits": made_up(decoder("llama", 50000, 128, 1), 256, rows=8),
    "long_rows": made_up(decoder("llama", 300, 256, 4), 2048),
    "many_rows": made_up(decoder("qwen3", 300, 256, 4), 64, rows=128),
    "experts": made_up(sparse(16, 4, 256, 512, 3), 256, rows=2),
    "smollm2_predict": shipped(SMOLLM2, run_mode="predict", predict_data="Hello", model=sized(max_new_tokens=4)),
    "evaluate_logits": made_up(decoder("llama", 30000, 128, 1), 128, rows=16, run_mode="eval"),
    "evaluate_long_rows": made_up(decoder("llama", 300, 256, 4), 2048, run_mode="eval"),
    "evaluate_many_rows": made_up(decoder("qwen3", 300, 256, 4), 64, rows=128, run_mode="eval"),
}
HELD_OUT = {
    "smollm2": shipped(SMOLLM2, 4),
    "smollm2_one_row": shipped(SMOLLM2, 2, runner_config={"batch_size": 1}),
    "quickstart": shipped("quickstart", 16),
    "qwen3_tied": made_up(decoder("qwen3", 32000, 640, 8, tie_word_embeddings=True), 512, accumulate=2),
    "bloom": made_up(BLOOM, 384, rows=2),
    "bloom_reward": shipped("bloom/tiny", model=sized(hidden_size=256, num_layers=3), runner_config={"batch_size": 32}),
    "pangu": shipped(
        "pangu_alpha/tiny", 32, model=sized(embedding_size=512, num_layers=6, num_heads=8, seq_length=256)
    ),
    "many_experts": made_up(sparse(64, 2, 128, 384, 4), 512, accumulate=2),
    "mllama": shipped("mllama/tiny"),
    "llama_predict": made_up(decoder("llama", 32000, 1024, 8), 1024, run_mode="predict"),
}


def with_inputs(recipe: dict, folder: Path) -> dict:
    """Give a made-up recipe its rows, and its weights if it does not train."""
    if "base_config" in recipe:
        return recipe
    model, runner, mode = recipe["model"]["model_config"], recipe["runner_config"], recipe["run_mode"]
    generator, data = random.Random(0), folder / "rows.jsonl"
    count = STEPS * runner["batch_size"] * runner["gradient_accumulation_steps"]
    rows = (generator.choices(range(model["vocab_size"]), k=model["seq_length"]) for _ in range(count))
    data.write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))
    dataset = {"data_loader": {"type": "HFDataLoader", "path": "json", "data_files": str(data)}}
    if mode == "train":
        return recipe | {"train_dataset": dataset}
    sizes = {key: value for key, value in model.items() if key not in ("type", "seq_length")}
    config = f"AutoConfig.for_model({model['type']!r}, **{sizes!r})"
    saving = f"AutoModelForCausalLM.from_config({config}).save_pretrained({str(folder / 'model')!r})"
    script = f"from transformers import AutoConfig, AutoModelForCausalLM; {saving}"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, env=os.environ | {"USE_TORCH": "1"})
    recipe = recipe | {"pretrained_model_dir": str(folder / "model")}
    if mode == "eval":
        return recipe | {"eval_dataset": dataset}
    prompt = {"predict_data": "Hello", "processor": {"type": "LlamaProcessor", "tokenizer": {"type": "ByteTokenizer"}}}
    return recipe | prompt | {"model": {"model_config": model | {"max_new_tokens": 4}}}


def write_recipe(name: str, folder: Path) -> Path:
    recipe = with_inputs((FITTED | HELD_OUT)[name], folder) | {"output_dir": str(folder / "output")}
    (path := folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return path


def peak_mib(recipe: Path) -> int:
    with recipe.with_suffix(".log").open("w+") as log:
        run = subprocess.Popen([sys.executable, "-m", "mindtrain", "run", "--config", recipe], stdout=log, stderr=log)
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise RuntimeError(recipe.with_suffix(".log").read_text()[-2000:])
    return usage.ru_maxrss // 1024


def checked(recipe: Path) -> dict:
    words = [sys.executable, "-m", "mindtrain", "check", "--json", "--config", recipe]
    return json.loads(subprocess.run(words, capture_output=True).stdout)


def main(names: list[str]) -> int:
    missed = 0
    for name in names or FITTED | HELD_OUT:
        with tempfile.TemporaryDirectory() as folder:
            recipe = write_recipe(name, Path(folder))
            report, measured = checked(recipe), peak_mib(recipe)
        estimated, least = report["estimated_memory"][0]["total_mib"], report["least_memory_mib"]
        error = estimated / measured - 1
        missed += abs(error) > TOLERANCE or least > measured
        print(
            f"{name:<18} estimated {estimated:>6,} MiB, at least {least:>6,}, took {measured:>6,}: {error:+.1%}",
            flush=True,
        )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
