"""Compares the memory estimate behind `check` and `plan` with the compiler's plan, on jobs of every family.

    python benchmarks/memory_estimate.py [NAME ...]

The estimate was fitted to the first thirteen. The others are kept out of any fitting.
"""

import os
import sys
import tempfile

os.environ.setdefault("GLOG_v", "3")

from mindtrain.config.overrides import parse_overrides  # noqa: E402
from mindtrain.config.recipe import load_recipe  # noqa: E402
from mindtrain.kernels.choice import DEFAULT_CHIP  # noqa: E402
from mindtrain.planning.memory import estimate_memory  # noqa: E402
from mindtrain.rehearsal.rehearse import rehearse  # noqa: E402
from mindtrain.training.job import prepare_job  # noqa: E402

SHORT = {
    "layers": "model.model_config.num_hidden_layers",
    "gpt_layers": "model.model_config.num_layers",
    "text_layers": "model.model_config.text_model.model_config.num_layers",
    "cross": "model.model_config.text_model.model_config.cross_attention_layers",
    "tied": "model.model_config.tie_word_embeddings",
    "vision": "model.model_config.vision_model.model_config",
    "dp": "parallel_config.data_parallel",
    "cp": "parallel_config.context_parallel",
    "mp": "parallel_config.model_parallel",
    "pp": "parallel_config.pipeline_stage",
    "ep": "parallel_config.expert_parallel",
    "micro": "parallel_config.micro_batch_num",
    "chunks": "model.model_config.pp_interleave_num",
    "schedule": "parallel.pipeline_config.pipeline_scheduler",
    "accumulate": "runner_config.gradient_accumulation_steps",
    "rows": "runner_config.batch_size",
    "recompute": "recompute_config.recompute",
    "select": "recompute_config.select_recompute",
    "shard": "parallel.enable_parallel_optimizer",
    "sums": "parallel.parallel_optimizer_config.gradient_accumulation_shard",
    "rank": "pet_config.lora_rank",
    "targets": "pet_config.target_modules",
    "dropout": "pet_config.lora_dropout",
    "frozen": "parallel.shard_frozen_weights",
    "offset": "model.model_config.offset",
}
# A job's overrides are laid over these, so that it stays the same when a shipped recipe gets another layout.
PLAIN = "cp=1 pp=1 ep=1 chunks=1 offset=0 accumulate=1 select=False sums=False shard=True"
LAYOUTS = {
    "qwen3": "dp=2 mp=4 rows=1 recompute=False",
    "llama": "dp=2 mp=4 rows=1 recompute=False",
    "qwen3_moe": "dp=2 mp=4 rows=1 recompute=False",
    "bloom": "dp=1 mp=8 rows=4 recompute=False shard=False",
    "mllama": "dp=2 mp=4 rows=1 recompute=True",
    "pangu_alpha": "dp=8 mp=1 rows=8 recompute=True",
}
SMALL_TOWER = "vision.num_hidden_layers=2 vision.num_global_layers=1 vision.intermediate_layers_indices=[0,1]"
SMALL_TOWER += " vision.vision_output_dim=3840"
IN_CHUNKS = "layers=8 dp=1 mp=2 pp=2 micro=4 rows=2 recompute=False"
MUON = 'optimizer={"type":"Muon"}'
# Name -> (recipe, the stage to compile, overrides)
JOBS = {
    "reference": ("qwen3_moe/finetune_30b_a3b", 1, "layers=4 mp=2 pp=2 micro=2 recompute=False"),
    "qwen3": ("qwen3/finetune_8b", 0, "layers=3 accumulate=1"),
    "bloom_4": ("bloom/reward_7b", 0, "gpt_layers=4 do_eval=False"),
    "bloom_7b": ("bloom/reward_7b", 0, "do_eval=False"),
    "pangu_368m": ("pangu_alpha/pretrain_368m", 0, ""),
    "pangu_pipeline": ("pangu_alpha/pretrain_200b", 0, "gpt_layers=4 dp=16 mp=8 pp=2 micro=2 rows=1"),
    "llama_accumulating": ("llama/finetune_8b", 0, "layers=3 accumulate=2 recompute=True shard=False"),
    "mllama": ("mllama/finetune_11b", 0, f"text_layers=2 cross=[1] {SMALL_TOWER}"),
    "pangu_13b_cut": ("pangu_alpha/pretrain_13b", 0, "gpt_layers=4 dp=2 mp=4"),
    "sharded_sums": ("llama/finetune_llama2_7b", 0, "layers=4 dp=8 mp=1 accumulate=4 sums=True"),
    "context": ("qwen3/finetune_8b", 0, "layers=3 cp=4 mp=1"),
    "selective": ("llama/finetune_llama2_7b", 0, "layers=4 dp=8 mp=1 accumulate=2 rows=4 sums=True select=True"),
    "experts": ("qwen3_moe/finetune_30b_a3b", 0, "layers=2 dp=8 mp=1 pp=1 ep=8 recompute=False"),
    "llama_pipeline": ("llama/finetune_8b", 0, "layers=8 dp=1 mp=2 pp=4 micro=4 rows=2 recompute=False"),
    "bloom_pipeline": ("bloom/reward_7b", 1, "gpt_layers=6 dp=2 mp=2 pp=2 micro=2 shard=True do_eval=False"),
    "tied_context": ("qwen3/finetune_8b", 0, "layers=4 tied=True dp=2 cp=2 mp=2 accumulate=1"),
    "mllama_pipeline": ("mllama/finetune_11b", 1, f"text_layers=4 cross=[1,3] {SMALL_TOWER} dp=2 mp=2 pp=2 micro=2"),
    "interleaved": ("llama/finetune_8b", 0, f"{IN_CHUNKS} chunks=2"),
    "gpipe": ("llama/finetune_8b", 1, f"{IN_CHUNKS} chunks=2 schedule=gpipe"),
    "zero_bubble": ("llama/finetune_8b", 0, f"{IN_CHUNKS} schedule=zero_bubble_v"),
    "lora": ("qwen3/finetune_8b", 0, "layers=4 dp=1 mp=1 rank=8"),
    "lora_accumulating": ("qwen3/finetune_8b", 0, "layers=4 dp=1 mp=1 rank=8 accumulate=2"),
    "lora_queries": ("qwen3/finetune_8b", 0, "layers=4 dp=1 mp=1 targets=q_proj,v_proj dropout=0.1"),
    "lora_sharded": ("qwen3/finetune_8b", 0, "layers=8 dp=4 mp=1 rank=8 recompute=True frozen=True"),
    "lora_experts": ("qwen3_moe/finetune_30b_a3b", 0, "layers=4 dp=1 mp=1 pp=2 micro=2 rank=8"),
    "muon": ("qwen3/finetune_8b", 0, f"layers=2 {MUON}"),
    "muon_experts": ("qwen3_moe/finetune_30b_a3b", 0, f"layers=2 dp=8 mp=1 pp=1 ep=8 recompute=True {MUON}"),
}


def job_of(recipe: str, written: str, folder: str):
    words, items = [], f"{PLAIN} {LAYOUTS[recipe.split('/')[0]]} {written}".split()
    for key, value in dict(item.split("=") for item in items).items():
        head, dot, tail = key.partition(".")
        words.append(f"--{SHORT.get(head, head)}{dot}{tail}={value}")
    overrides = parse_overrides(words) | {"pretrained_model_dir": "", "output_dir": folder}
    overrides["parallel.dataset_strategy"] = None
    job = prepare_job(load_recipe(recipe, overrides), None, reads_inputs=False)
    job.problems.raise_any()
    return job


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            recipe, stage, written = JOBS[name]
            job = job_of(recipe, written, folder)
            estimated, planned = (
                estimate_memory(job)[stage].total_mib,
                rehearse(job, DEFAULT_CHIP, [stage])[0]["peak_memory_mib"],
            )
        print(
            f"{name:<20} estimated {estimated:>7,} MiB, planned {planned:>7,}: {estimated / planned - 1:+.1%}",
            flush=True,
        )
