"""MindFormers' keys that only Bloom, PanGu-alpha or Mllama has."""

from mindtrain.config.upstream.pending import Pending, each, when_set

_UNUSED_UPSTREAM = "Left over from transformers' config; it has no effect in MindFormers either."
_UNREAD = "MindFormers does not read it either."
_OF_THE_WHOLE = (
    "compute_dtype", "layernorm_compute_type", "softmax_compute_type", "param_init_type", "use_flash_attention",
    "initializer_range",
)  # fmt: skip
_LEFT_OVER = (
    "max_length", "output_attentions", "output_hidden_states", "add_cross_attention", "chunk_size_feed_forward",
    "tf_legacy_loss", "tie_encoder_decoder", "torchscript", "use_bfloat16",
)  # fmt: skip

WITHOUT_EFFECT = {
    "BloomConfig.embedding_dropout_prob": _UNREAD,
    "BloomConfig.is_sample_acceleration": "Tokens are always chosen on the host.",
    "BloomConfig.unk_token_id": "Special tokens come from the tokenizer.",
    **each("Only matters with `use_moe`.", "PanguAlphaConfig", "expert_num", "per_token_num_experts_chosen"),
    "MllamaConfig.is_training": "`run_mode` says whether the model trains.",
    **each(_UNUSED_UPSTREAM, "MllamaVisionConfig", *_LEFT_OVER, "temperature", "top_k", "top_p", "tie_word_embeddings"),
    **each("The whole model's setting wins, as in MindFormers.", "MllamaVisionConfig", *_OF_THE_WHOLE),
    "MllamaVisionConfig.max_num_images": "The processor's `max_num_images`, or else the data, says how many a row has.",
    **each(_UNUSED_UPSTREAM, "MllamaTextConfig", *_LEFT_OVER),
    "MllamaTextConfig.emb_dropout_prob": _UNREAD,
    "MllamaTextConfig.image_token_index": "The image token comes from the tokenizer.",
    "MllamaTextConfig.use_past_shard": "The KV cache is always split as the heads are.",
}

PENDING: dict[str, Pending] = {"PanguAlphaConfig.use_moe": when_set("PanGu-alpha with experts")}
