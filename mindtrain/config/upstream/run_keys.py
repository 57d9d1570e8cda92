"""MindFormers' keys for the run, its data and its callbacks."""

from mindtrain.config.upstream.pending import Pending, when_set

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
    "layer_decay": "Only matters with `layer_scale`.",
    "lr_scale_factor": "Only matters with `lr_scale`.",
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
}

PENDING: dict[str, Pending] = {
    "adapter_id": when_set("loading an adapter"),
    "layer_scale": when_set("a learning rate for each layer"),
    "lr_scale": when_set("scaling the learning rate by the batch"),
    "model_config.is_dynamic": when_set("training with dynamic shapes"),
}
