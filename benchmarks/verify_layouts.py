"""Runs `mindtrain verify` on the tiny twins under every parallel feature, alone and combined.

    python benchmarks/verify_layouts.py [NAME ...]

A NAME such as `moe` or `pp` keeps only the cases whose label contains it.
"""

import json
import subprocess
import sys
import tempfile

from mindtrain.config.files import SHIPPED

MODELS = {
    "dense": "qwen3/tiny",
    "moe": "qwen3_moe/tiny",
    "bloom": "bloom/tiny",
    "pangu": "pangu_alpha/tiny",
    "mllama": "mllama/tiny",
}
PLAIN = {
    "parallel_config.data_parallel": 1,
    "parallel_config.model_parallel": 1,
    "parallel_config.pipeline_stage": 1,
    "parallel_config.use_seq_parallel": False,
    "parallel.enable_parallel_optimizer": False,
    "runner_config.batch_size": 2,
    "runner_wrapper.max_grad_norm": 0.1,  # far below the real norm, so that clipping always bites
}
FEATURES = {
    "dp": {"parallel_config.data_parallel": 2},
    "mp": {"parallel_config.model_parallel": 2},
    "sp": {"parallel_config.model_parallel": 2, "parallel_config.use_seq_parallel": True},
    "pp": {"parallel_config.pipeline_stage": 2},
    "pp4": {
        "parallel_config.pipeline_stage": 4,
        "parallel_config.micro_batch_num": 4,
        "model.model_config.num_hidden_layers": 4,
    },
    "cp": {"parallel_config.context_parallel": 2},
    "cp4": {"parallel_config.context_parallel": 4},
    "ep": {"parallel_config.data_parallel": 2, "parallel_config.expert_parallel": 2},
    "ep4": {"parallel_config.expert_parallel": 4},
    "shard": {"parallel_config.data_parallel": 2, "parallel.enable_parallel_optimizer": True},
    "in_pairs": {
        "parallel_config.data_parallel": 4,
        "parallel.parallel_optimizer_config.optimizer_weight_shard_size": 2,
    },
    "shard_sums": {"parallel.parallel_optimizer_config.gradient_accumulation_shard": True},
    "accumulate": {"runner_config.gradient_accumulation_steps": 2},
    "interleave": {"micro_batch_interleave_num": 2},
    "recompute": {"recompute_config.recompute": True},
    "select": {"recompute_config.select_recompute": True},
    "keep_comm": {"recompute_config.mp_comm_recompute": False, "recompute_config.recompute_slice_activation": True},
    "regather": {"recompute_config.parallel_optimizer_comm_recompute": True},
    "tied": {"model.model_config.tie_word_embeddings": True},
    "uneven": {"model.model_config.num_hidden_layers": 3, "model.model_config.offset": [0, 1]},
    "whole_embedding": {"parallel_config.vocab_emb_dp": True},
    "full_batch": {"parallel.full_batch": True, "runner_config.sink_mode": False},
    "no_sink": {"runner_config.sink_mode": False},
    "mode0": {"parallel.parallel_mode": 0},
    "mode2": {"parallel.parallel_mode": 2},
    "no_flash": {"model.model_config.use_flash_attention": False},
    "eval": {"do_eval": True},
    "deep": {"model.model_config.num_hidden_layers": 5},
    "one_graph": {"context.share_layer_graphs": True},
    "micro": {"parallel_config.micro_batch_num": 2},
    "masked": {"model.model_config.mask_layerWithHead_config": "{0: [1], 2: [2]}"},
    "predict": {
        "run_mode": "predict",
        "predict_data": '["The sum of 1 and 2 is", "Today", "The word river has 5 letters."]',
        "model.model_config.max_new_tokens": 6,
    },
    "pictures": {"predict_data": SHIPPED / "mllama" / "pictures" / "eval.json"},
    "bytes": {"processor.tokenizer.type": "ByteTokenizer"},
    "no_cache": {"model.model_config.use_past": False},
    "910a": {"chip": "Ascend910A", "model.model_config.compute_dtype": "float16"},
}
ON_BOTH = [
    "dp",
    "mp",
    "sp",
    "pp",
    "shard",
    "cp",
    "mp interleave",
    "recompute",
    "deep shard sp recompute regather eval one_graph",
    "deep cp select one_graph",
    "shard sp pp",
    "cp sp select",
    "shard pp interleave recompute regather eval",
    "shard shard_sums accumulate no_sink eval",
]
ON_ONE = {
    "bloom": ["sp eval", "mp", "dp pp micro eval", "cp 910a", "dp mp predict", "shard sp recompute one_graph"],
    "pangu": [
        "shard mp pp",
        "sp masked whole_embedding",
        "shard mp recompute one_graph",
        "mp pp predict",
        "dp pp no_cache predict",
    ],
    "mllama": ["dp mp predict pictures"],
    "moe": [
        "ep",
        "shard sp ep4",
        "ep pp recompute",
        "deep shard ep recompute one_graph",
        "pp4 tied",
        "mp 910a",
        "dp mp predict bytes",
        "mp recompute keep_comm whole_embedding",
    ],
    "dense": [
        "cp4 no_flash",
        "shard shard_sums pp tied uneven",
        "dp accumulate full_batch eval",
        "dp mode0 accumulate",
        "shard mode0",
        "dp mode0 recompute one_graph",
        "shard in_pairs",
        "mp mode2",
    ],
}
CASES = [(model, case) for case in ON_BOTH for model in ("dense", "moe")] + [
    (m, case) for m in ON_ONE for case in ON_ONE[m]
]


def verify(recipe: str, features: list[str]) -> dict:
    overrides = PLAIN | {key: value for name in features for key, value in FEATURES[name].items()}
    with tempfile.TemporaryDirectory() as folder:
        if "predict" in features:  # from the weights of a short run
            training = ["run", "--config", recipe, "--device_target", "CPU", "--output_dir", folder]
            subprocess.run([sys.executable, "-m", "mindtrain", *training], stdout=subprocess.DEVNULL, check=True)
            overrides["load_checkpoint"] = folder
        flags = [f"--{key}={value}" for key, value in (overrides | {"output_dir": folder}).items()]
        command = [sys.executable, "-m", "mindtrain", "verify", "--json", "--config", recipe, *flags]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def main(wanted: list[str]) -> int:
    failures = 0
    for model, case in CASES:
        label = f"{model}: {case}"
        if all(name in label for name in wanted):
            report = verify(MODELS[model], case.split())
            failures += not report["ok"]
            outcome = f"{report['max_relative_error']:.1e}" if report["ok"] else " ".join(report["errors"])
            print(f"{label:<56} {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
