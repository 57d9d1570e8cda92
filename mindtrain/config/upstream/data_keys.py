"""MindFormers' keys for datasets, their loaders and their handlers."""

from mindtrain.config.upstream.pending import Pending, each, when_set

_FIXED_COLUMNS = "The dataset class decides which columns the model gets."
_AS_POSITIONS = "Sample boundaries always travel as positions."
_STATIC_SHAPES = "Shapes are static: rows are padded or packed to `seq_length`. The run says so."
_MEGATRON = "BlendedMegatronDatasetDataLoader"

WITHOUT_EFFECT = {
    "dataset.batch_size": "`runner_config.batch_size` wins, as in MindFormers.",
    **each(
        "The top-level key wins, as in MindFormers.",
        "dataset",
        "seed",
        "auto_tune",
        "filepath_prefix",
        "autotune_per_step",
        "profile",
        "do_eval",
    ),
    **each(_FIXED_COLUMNS, "dataset", "construct_args_key", "output_columns"),
    **each(_STATIC_SHAPES, "dataset", "divisor", "remainder"),
    "model_config.is_dynamic": _STATIC_SHAPES,
    "AlpacaInstructDataHandler.padding": "Rows are padded as they are batched, so samples can always be packed.",
    "AlpacaInstructDataHandler.output_columns": _FIXED_COLUMNS,
    "PackingHandler.output_columns": _FIXED_COLUMNS,
    "HFDataLoader.column_names": _FIXED_COLUMNS,
    **each(
        _AS_POSITIONS,
        "HFDataLoader",
        "create_attention_mask",
        "create_compressed_eod_mask",
        "compressed_eod_mask_length",
    ),
    "HFDataLoader.use_broadcast_data": "Every rank reads its own rows.",
    f"{_MEGATRON}.column_names": _FIXED_COLUMNS,
    **each(
        _AS_POSITIONS, f"{_MEGATRON}.config", "create_attention_mask", "eod_pad_length", "compressed_eod_mask_length"
    ),
    **each(
        "Rows are found by arithmetic, so no index is built or cached.",
        f"{_MEGATRON}.config",
        "num_dataset_builder_threads",
        "path_to_cache",
    ),
}

PENDING: dict[str, Pending] = {
    "dataset.token_monitor": when_set("counting each token's occurrences"),
    "HFDataLoader.streaming": when_set("streaming a dataset"),
}
