"""The cases of the sweep. A case is a family's tiny twin and some features, as in "qwen3_moe ep pp 910a"."""

import math
from typing import Any

TEXT, VISION = (f"model.model_config.{part}_model.model_config" for part in ("text", "vision"))
_SETTLED_SCALE = {"runner_wrapper.scale_sense.loss_scale_value": 1024}  # from 2^32, the first steps are all skipped
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {},
    "bloom": _SETTLED_SCALE,
    "pangu_alpha": _SETTLED_SCALE,
    "mllama": {f"{VISION}.num_hidden_layers": 1, f"{VISION}.intermediate_layers_indices": [0, 1]},
}
VARIANTS = ("qwen2", "qwen2_moe", "mistral", "mixtral", "glm", "glm4", "glm4_moe", "deepseek_v3")
"""These share the decoder with the first three, so only some of their layouts are swept."""
PLAIN = {
    "parallel_config.data_parallel": 1,
    "parallel_config.model_parallel": 1,
    "parallel_config.pipeline_stage": 1,
    "parallel_config.expert_parallel": 1,
    "parallel_config.micro_batch_num": 2,
    "parallel_config.use_seq_parallel": False,
    "parallel.enable_parallel_optimizer": False,
    "recompute_config.recompute": False,
    "runner_config.gradient_accumulation_steps": 1,
    "runner_wrapper.max_grad_norm": 0.1,  # far below the real norm, so that clipping always bites
}
_SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"
_EVALUATING_BETWEEN = {"eval_step_interval": 1}
FEATURES: dict[str, dict[str, Any]] = {
    "dp": {"parallel_config.data_parallel": 2},
    "mp": {"parallel_config.model_parallel": 2},
    "sp": {"parallel_config.model_parallel": 2, "parallel_config.use_seq_parallel": True},
    "pp": {"parallel_config.pipeline_stage": 2},
    "pp4": {
        "parallel_config.pipeline_stage": 4,
        "parallel_config.micro_batch_num": 4,
    },
    "chunks": {"model.model_config.pp_interleave_num": 2, **_EVALUATING_BETWEEN},
    "gpipe": {_SCHEDULER: "gpipe"},
    "zero_bubble": {_SCHEDULER: "zero_bubble_v", "parallel_config.micro_batch_num": 4, **_EVALUATING_BETWEEN},
    "uneven_chunks": {
        "model.model_config.num_hidden_layers": 5,
        "model.model_config.offset": [[0, 0], [1, 0]],
        "recompute_config.recompute": [[1, 0], [1, 1]],
    },
    "cp": {"parallel_config.context_parallel": 2},
    "cp4": {"parallel_config.context_parallel": 4},
    "ep": {"parallel_config.data_parallel": 2, "parallel_config.expert_parallel": 2},
    "ep_in_mp": {"parallel_config.expert_parallel": 2},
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
    "host_state": {"optimizer.swap": True},
    "host_state_gpt": {"optimizer.offload": True},
    "host_attention": {"swap_config.swap": True},
    "host_layers": {"swap_config.swap": True, "swap_config.layer_swap.layers": True},
    "tied": {"model.model_config.tie_word_embeddings": True},
    "odd_sizes": {"model.model_config.vocab_size": 261, "model.model_config.num_key_value_heads": 1},
    "uneven": {"model.model_config.num_hidden_layers": 3, "model.model_config.offset": [0, 1]},
    "whole_embedding": {"parallel_config.vocab_emb_dp": True},
    "full_batch": {"parallel.full_batch": True, "runner_config.sink_mode": False},
    "no_sink": {"runner_config.sink_mode": False},
    "mode0": {"parallel.parallel_mode": 0},
    "mode2": {"parallel.parallel_mode": 2},
    "no_flash": {"model.model_config.use_flash_attention": False},
    "shallow": {"model.model_config.num_hidden_layers": 1},
    "deep": {"model.model_config.num_hidden_layers": 5},
    "deep_gpt": {"model.model_config.num_layers": 4},
    "one_graph": {"context.share_layer_graphs": True},
    "masked": {"model.model_config.mask_layerWithHead_config": "{0: [1], 2: [2]}"},
    "no_cache": {"model.model_config.use_past": False},
    "frozen": {"model.model_config.freeze_vision": True, "model.model_config.stage": 1},
    "deep_text": {f"{TEXT}.num_layers": 4, f"{TEXT}.cross_attention_layers": [1, 3]},
    "one_kv_head": {f"{TEXT}.n_kv_heads": 1},
    # Cross-attention starts behind shut gates, and `verify` turns dropout off, so a test compares these masks instead.
    "cross_dropout": {f"{TEXT}.attention_dropout": 0.2},
    "wide_residual": {"model.model_config.fp32_residual_connection": True},
    "z_loss": {"model.model_config.moe_z_loss_coeff": 0.01},
    "two_ahead": {"model.model_config.num_nextn_predict_layers": 2, "model.model_config.offset": [0, 0]},
    "padded_v": {"model.model_config.pad_v_heads": True, "model.model_config.q_lora_rank": 0},
    "lora": {"pet_config.lora_rank": 3, "pet_config.lora_dropout": 0.2},
    "shard_frozen": {"parallel.shard_frozen_weights": True},
    "on_tables": {"pet_config.target_modules": "all-linear,embed_tokens,lm_head"},
    "on_router": {"pet_config.target_modules": "gate,up_proj,v_proj"},
    "on_last_layer": {"pet_config.target_modules": r".*layers\.1\..*down_proj"},
    "on_text": {"pet_config.exclude_modules": ".*vision_model.*|.*projector"},
    "new_tokens": {"new_tokens": '["sum of", "word"]'},
    "frozen_first": {"freeze": r"['embed_tokens', 'layers\.0\.', 'q_proj']"},
    "frozen_last": {"freeze": r"['lm_head', 'layers\.1\.', 'model\.norm']"},
    "muon": {"optimizer": "{type: Muon, weight_decay: 0.1}"},
    # This one must follow "muon", which replaces the whole section.
    "groups": {
        "optimizer.param_groups": "[{params: [k_proj, 'norm'], lr_scale: 3, weight_decay: 0.2},"
        " {params: [o_proj, lm_head], lr_schedule: {type: cosine, learning_rate: 0.003}}]"
    },
    "lora_plus": {"optimizer.param_groups": "[{params: lora_B, lr_scale: 16}]"},
    "lm_z_loss": {"task.z_loss": 0.01},
    "910a": {},
}

_CHIPS = ("", "910a")
_EVERY_WAY = [
    *(f"{family} {layout} {chip}" for chip in _CHIPS for layout in ("pp", "sp", "shard", "") for family in FAMILIES),
    "qwen3_moe pp4 deep tied",
    "mllama pp4 deep_text",
    "llama mp pp",
    "qwen3 mp pp tied odd_sizes",
    "mllama sp one_kv_head",
    "qwen3 pp chunks tied uneven_chunks",
    "qwen3_moe pp zero_bubble tied uneven_chunks",
    "pangu_alpha dp pp no_cache masked",
    *(f"{family} sp pp" for family in ("qwen2", "mistral", "glm", "glm4")),
    *(f"{family} sp pp ep_in_mp" for family in ("qwen2_moe", "mixtral", "glm4_moe", "deepseek_v3")),
    *(f"{family} 910a" for family in ("mistral", "glm", "deepseek_v3")),
    "deepseek_v3 mp padded_v tied",
    "qwen2 mp wide_residual",
    "qwen3 sp pp lora on_tables odd_sizes",
    "qwen3 mp pp lora new_tokens tied",
]
# Prediction sets these features aside, or takes their ranks for data ranks, so it would repeat one of the cases above.
_TRAINING_ONLY = [
    *(f"{family} cp {chip}" for chip in _CHIPS for family in FAMILIES),
    "qwen3_moe ep",
    "qwen3 sp cp odd_sizes",
    "qwen3 pp tied uneven interleave 910a",
    "qwen3 dp accumulate full_batch",
    "qwen3 dp mode0 accumulate",
    "qwen3 shard mode0 no_sink",
    "qwen3 mp mode2 interleave no_flash",
    "qwen3 mp pp mode2",
    "qwen3 shard in_pairs",
    "qwen3 shard shard_sums accumulate",
    "qwen3 shard deep recompute regather one_graph",
    "llama shard pp tied uneven interleave recompute regather",
    "qwen3_moe mp recompute keep_comm whole_embedding",
    "qwen3_moe shard sp ep4",
    "qwen3_moe ep pp recompute",
    "qwen3_moe cp4 select",
    "qwen3_moe ep pp chunks deep",
    "qwen3_moe mp pp zero_bubble deep",
    "qwen3_moe pp chunks gpipe deep",
    "mllama pp chunks deep_text",
    "mllama pp zero_bubble deep_text",
    "pangu_alpha pp chunks deep_gpt",
    "pangu_alpha pp zero_bubble deep_gpt",
    "bloom pp chunks deep_gpt",
    "qwen3 shard pp zero_bubble deep tied",
    "bloom mp recompute one_graph",
    "mllama cp one_kv_head cross_dropout",
    "mllama shard recompute frozen",
    "mixtral cp z_loss",
    "deepseek_v3 cp select",
    "deepseek_v3 shard pp tied two_ahead recompute",
    "deepseek_v3 pp chunks deep",
    "deepseek_v3 pp zero_bubble deep",
    "qwen2_moe shard accumulate",
    "qwen3 shard sp pp lora",
    "qwen2_moe accumulate lora on_tables",
    "llama recompute lora new_tokens",
    "qwen3 cp lora on_tables recompute shard_frozen",
    "qwen3_moe dp mp lora tied shard_frozen",
    "qwen3_moe ep cp lora shard_frozen",
    "qwen3 pp chunks deep lora on_last_layer",
    "qwen3_moe pp zero_bubble deep lora",
    "qwen3_moe ep lora recompute",
    "qwen3_moe sp lora on_router",
    "qwen2_moe sp pp ep_in_mp lora",
    "deepseek_v3 sp lora",
    "bloom mp lora",
    "pangu_alpha pp lora 910a",
    "mllama sp lora",
    "mllama pp lora on_text",
    "mllama pp frozen",
    "qwen3_moe pp frozen_first",
    "qwen3 pp frozen_last",
    "qwen3 host_state host_layers",
    "qwen3 shard accumulate host_state host_layers",
    "qwen3 pp host_state host_layers",
    "qwen3 sp select host_layers",
    "qwen3 pp zero_bubble deep tied host_state host_attention",
    "qwen3_moe ep host_state host_layers",
    "bloom host_state_gpt host_layers",
    "mllama host_state host_layers",
    "qwen3_moe lora host_state host_layers",
    "qwen3 mp pp tied odd_sizes groups lm_z_loss",
    "qwen3 shard host_state groups",
    "qwen3_moe cp lora muon lora_plus lm_z_loss",
    "qwen3 muon",
    "qwen3 dp muon",
    "qwen3 shard mp muon groups lm_z_loss",
    "qwen3 shard in_pairs sp muon",
    "qwen3 mp pp muon tied 910a",
    "qwen3_moe ep shard pp muon lm_z_loss",
    "qwen3_moe shard mp muon",
    "qwen3_moe ep lora muon lora_plus",
    "deepseek_v3 mp muon",
    "mllama mp muon",
]
CASES = {" ".join(case.split()): case in _EVERY_WAY for case in (*_EVERY_WAY, *_TRAINING_ONLY)}
"""Each with whether it predicts too."""
RESUMED = ("qwen3 pp chunks tied uneven_chunks", "qwen3_moe pp zero_bubble tied uneven_chunks")
"""These also resume from the checkpoint of a plain pipeline."""
ROWS = 8
"""The global batch of every case."""


def settings_of(case: str) -> dict[str, Any]:
    family, *features = case.split()
    settings = (
        PLAIN
        | ({} if family in VARIANTS else FAMILIES[family])
        | {key: value for name in features for key, value in FEATURES[name].items()}
    )
    if "910a" in features and "runner_wrapper.scale_sense.loss_scale_value" not in settings:
        settings |= {f"model.model_config.{key}": "float16" for key in ("compute_dtype", "rotary_dtype")}
        settings["runner_wrapper.scale_sense"] = 1024.0
    is_pipeline = settings["parallel_config.pipeline_stage"] > 1
    repeats = settings[
        "parallel_config.micro_batch_num" if is_pipeline else "runner_config.gradient_accumulation_steps"
    ]
    shares = settings["parallel_config.data_parallel"] * repeats * settings.get("micro_batch_interleave_num", 1)
    return settings | {"runner_config.batch_size": ROWS // shares}


def ranks_of(case: str) -> int:
    settings = settings_of(case)
    degrees = ("data_parallel", "model_parallel", "context_parallel", "pipeline_stage")
    return math.prod(settings.get(f"parallel_config.{degree}", 1) for degree in degrees)


def chip_of(case: str) -> str:
    return "Ascend910A" if "910a" in case.split() else "Ascend910B1"


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]
