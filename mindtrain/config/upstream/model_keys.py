"""MindFormers' keys for a model."""

from mindtrain.config.upstream.pending import Pending

WITHOUT_EFFECT = {
    "model_config.qkv_concat": "Weights are converted to the model's own layout as they load.",
    "model_config.input_sliced_sig": "Whether rows are already shifted is read from the data.",
    "model_config.moe_grouped_gemm": "Experts are always stacked, and use the grouped kernel wherever it exists.",
    "model_config.max_position_embeddings": "Rotary angles are computed from positions, with no table.",
    "model_config.bos_token_id": "Special tokens come from the tokenizer.",
    "model_config.pad_token_id": "Masks come from lengths, never from comparing ids with the pad id.",
}

PENDING: dict[str, Pending] = {}
