"""MindFormers' keys that are accepted but have no effect, and those that ask for a feature that this release lacks.

A key is written as its path in the recipe, or as `Class.key` for a key of a registered class. `model_config.key` stands
for any model's config, and `dataset.key` for either dataset section.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mindtrain.errors import Problems

_SCHEDULE_WINS = "`lr_schedule` sets the rate, as in MindFormers."
_FIXED_COLUMNS = "The dataset class decides which columns the model gets."
_NO_INDEX_FILES = "Rows are found by arithmetic, so no index is built or cached."
_AS_POSITIONS = "Sample boundaries always travel as positions."
_UNUSED_UPSTREAM = "Left over from transformers' config; it has no effect in MindFormers either."
_OF_THE_WHOLE = (
    "compute_dtype", "layernorm_compute_type", "softmax_compute_type", "param_init_type", "use_flash_attention",
    "initializer_range",
)  # fmt: skip

WITHOUT_EFFECT = {
    "use_legacy": "There is one model stack.",
    "auto_trans_ckpt": "Weights are always sliced for the current layout as they load.",
    "transform_process_num": "Weights need no conversion step.",
    "load_ckpt_format": "The format is read from the files.",
    "modal_type": "A prompt's record says whether it has pictures.",
    "TextProcessor.return_tensors": "Prompts always reach the model as MindSpore tensors.",
    "layer_decay": "Only matters with `layer_scale`.",
    "lr_scale_factor": "Only matters with `lr_scale`.",
    "metric": "The model's task decides what an evaluation reports.",
    "trainer.model_name": "A label; `model` decides the network.",
    "runner_config.per_epoch_size": "Obsolete in MindFormers too; `sink_size` replaces it.",
    "parallel_config.gradient_aggregation_group": "MindSpore sends each weight's gradient by itself.",
    "AdamW.learning_rate": _SCHEDULE_WINS,
    "FP32StateAdamWeightDecay.learning_rate": _SCHEDULE_WINS,
    "CheckpointMonitor.checkpoint_format": "Checkpoints are always safetensors.",
    "CheckpointMonitor.remove_redundancy": "Each slice is always saved once.",
    "CheckpointMonitor.save_network_params": "`mindtrain export` writes the weights alone.",
    "CheckpointMonitor.save_trainable_params": "`mindtrain export` writes the weights alone.",
    "dataset.batch_size": "`runner_config.batch_size` wins, as in MindFormers.",
    "dataset.seed": "The top-level `seed` wins, as in MindFormers.",
    "dataset.construct_args_key": _FIXED_COLUMNS,
    "dataset.output_columns": _FIXED_COLUMNS,
    "AlpacaInstructDataHandler.padding": "Rows are padded as they are batched, so samples can always be packed.",
    "HFDataLoader.create_attention_mask": _AS_POSITIONS,
    "HFDataLoader.create_compressed_eod_mask": _AS_POSITIONS,
    "model_config.qkv_concat": "Weights are converted to the model's own layout as they load.",
    "model_config.input_sliced_sig": "Whether rows are already shifted is read from the data.",
    "model_config.moe_grouped_gemm": "Experts are always stacked, and use the grouped kernel wherever it exists.",
    "model_config.max_position_embeddings": "Rotary angles are computed from positions, with no table.",
    "model_config.bos_token_id": "Special tokens come from the tokenizer.",
    "model_config.pad_token_id": "Masks come from lengths, never from comparing ids with the pad id.",
    "HFDataLoader.compressed_eod_mask_length": _AS_POSITIONS,
    "HFDataLoader.use_broadcast_data": "Every rank reads its own rows.",
    "BlendedMegatronDatasetDataLoader.column_names": _FIXED_COLUMNS,
    "BlendedMegatronDatasetDataLoader.config.create_attention_mask": _AS_POSITIONS,
    "BlendedMegatronDatasetDataLoader.config.eod_pad_length": _AS_POSITIONS,
    "BlendedMegatronDatasetDataLoader.config.compressed_eod_mask_length": _AS_POSITIONS,
    "BlendedMegatronDatasetDataLoader.config.num_dataset_builder_threads": _NO_INDEX_FILES,
    "BlendedMegatronDatasetDataLoader.config.path_to_cache": _NO_INDEX_FILES,
    "MllamaVisionConfig.length_penalty": _UNUSED_UPSTREAM,
    "MllamaVisionConfig.max_length": _UNUSED_UPSTREAM,
    "MllamaVisionConfig.min_length": _UNUSED_UPSTREAM,
    **{f"MllamaVisionConfig.{key}": "The whole model's setting wins, as in MindFormers." for key in _OF_THE_WHOLE},
    "MllamaTextConfig.output_attentions": _UNUSED_UPSTREAM,
    "MllamaTextConfig.output_hidden_states": _UNUSED_UPSTREAM,
    "MllamaTextConfig.image_token_index": "The image token comes from the tokenizer.",
    "MllamaTextConfig.use_past_shard": "The KV cache is always split as the heads are.",
    "MllamaProcessor.add_special_tokens": "A conversation always has one begin-of-text token.",
    "MllamaProcessor.ignore_token_id": "Labels go straight to the model, so their marker is never seen.",
    "MllamaProcessor.output_columns": _FIXED_COLUMNS,
}


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "none")


# Each key has a test of whether a value asks for the feature, and the feature's name. Any other value is accepted.
PENDING: dict[str, tuple[Callable[[Any], bool], str]] = {
    "adapter_id": (_is_set, "loading an adapter"),
    "layer_scale": (_is_set, "a learning rate for each layer"),
    "lr_scale": (_is_set, "scaling the learning rate by the batch"),
    "model_config.is_dynamic": (_is_set, "training with dynamic shapes"),
}


def set_aside(values: Mapping[str, Any], key: str, owner: str, problems: Problems) -> dict[str, Any]:
    """Return a section without the keys in the tables above, and report any that asks for a missing feature.

    `key` is where the section stands in the recipe, and `owner` is what the tables call it.
    """
    kept = {}
    for name, value in values.items():
        entry = f"{owner}.{name}".lstrip(".")
        if entry in PENDING and PENDING[entry][0](value):
            problems.add(f"{key}.{name}: {PENDING[entry][1]} is not supported in this release.".lstrip("."))
        elif entry not in PENDING and entry not in WITHOUT_EFFECT:
            kept[name] = value
    return kept
