"""MindFormers' keys for a model. `decoder` stands for the `model_config` of any family that has the shared decoder."""

from mindtrain.config.upstream.pending import Pending, unless, when_set


def _of(owner: str, names: str, reason: str) -> dict[str, str]:
    return dict.fromkeys((f"{owner}.{name}" for name in names.split()), reason)


_FUSED = "The fused kernel is used wherever the chip has one."
_OWN_SPLITS = "Each layer chooses its own splits, collectives and their overlap."
_AS_LOADED = "Weights are converted to the model's own layout as they load."
_NO_MASK = "No S x S mask is built on the host; the kernel is told where samples end."
_DISPATCH = "Tokens always reach their experts by one all-to-all and a grouped matmul."
_UNREAD = "MindFormers' Llama does not read it either."
_LOGGED = "Every loss and each expert's load are always logged."

WITHOUT_EFFECT = {
    "model_config.qkv_concat": _AS_LOADED,
    "model_config.input_sliced_sig": "Whether rows are already shifted is read from the data.",
    "model_config.moe_grouped_gemm": _DISPATCH,
    "model_config.bos_token_id": "Special tokens come from the tokenizer.",
    "model_config.pad_token_id": "Masks come from lengths, never from comparing ids with the pad id.",
    "decoder.gmask_token_id": "Special tokens come from the tokenizer.",
    "decoder.auto_map": "Classes are found by `type`.",
    "decoder.use_cache": "It is transformers' key. `use_past` decides whether prediction keeps a cache.",
    "decoder.calculate_per_token_loss": "The loss is always a mean over all of a step's targets.",
    "decoder.apply_query_key_layer_scaling": "It only keeps a 16-bit softmax in range, and cancels out.",
    "decoder.attention_softmax_in_fp32": "`softmax_compute_dtype` decides that, outside flash attention.",
    "decoder.use_ring_attention": "Context parallelism always swaps tokens for heads, with the same result.",
    **_of("decoder", "ffn_concat mlp_concat mla_qkv_concat", _AS_LOADED),
    **_of(
        "decoder",
        "use_fused_rope use_fused_swiglu use_fused_mla fused_rms_norm fused_norm apply_rope_fusion bias_swiglu_fusion "
        "bias_dropout_fusion moe_router_fusion moe_permute_fusion enable_high_performance input_layout",
        _FUSED,
    ),
    **_of(
        "decoder",
        "compute_in_2d rmsnorm_compute_2d fine_grain_interleave parallel_optimizer use_past_shard disable_lazy_inline "
        "attn_reduce_scatter attn_allgather attn_allreduce ffn_reduce_scatter ffn_allgather ffn_allreduce "
        "moe_shared_expert_overlap",
        _OWN_SPLITS,
    ),
    **_of(
        "decoder",
        "use_attn_mask_compression use_eod_attn_mask_compression enable_fa_var_len mask_generate mask_func_type",
        _NO_MASK,
    ),
    **_of("decoder", "use_rope_slice chunk_prefill", "Prompts always enter the cache in chunks of one size."),
    **_of(
        "decoder",
        "moe_token_dispatcher_type use_alltoall use_pad_tokens npu_nums_per_device dispatch_global_max_bs",
        _DISPATCH,
    ),
    **_of("decoder", "print_separate_loss print_expert_load", _LOGGED),
    **_of("LlamaConfig", "kv_channels rotary_emb_base pretrain_seqlen", _UNREAD),
    **_of(
        "moe_config",
        "routing_policy expert_group_size use_fused_ops_topkrouter use_fused_ops_permute enable_gmm_safe_tokens "
        "use_allgather_dispatcher group_wise_a2a enable_deredundency npu_nums_per_device max_router_load",
        _DISPATCH,
    ),
    **_of(
        "moe_config",
        "expert_model_parallel moe_shared_expert_overlap comp_comm_parallel comp_comm_parallel_degree",
        _OWN_SPLITS,
    ),
    **_of(
        "moe_config",
        "enable_cold_hot_expert hot_expert_num cold_token_percent update_step cur_layer moe_module_name",
        "Experts stay on their ranks, however busy they are.",
    ),
    **_of("moe_config", "save_token_distribution callback_moe_droprate", _LOGGED),
    **_of(
        "TopkBiasBalanceCallback",
        "num_layers mtp_depth expert_num micro_batch_num gradient_accumulation_steps",
        "The step moves the routers' biases, and knows these sizes.",
    ),
}

PENDING: dict[str, Pending] = {
    "decoder.quantization_config": when_set("quantised inference"),
    "decoder.quant_config": when_set("quantised inference"),
    "decoder.quantization_bit": unless(0, feature="quantised inference"),
    "decoder.pre_seq_len": when_set("prefix tuning"),
    "decoder.prefix_projection": when_set("prefix tuning"),
    "decoder.rmsnorm": unless(True, feature="a norm other than RMSNorm"),
    "decoder.normalization": unless("RMSNorm", feature="a norm other than RMSNorm"),
    "decoder.post_layer_norm": unless(True, feature="a model with no final norm"),
    "decoder.apply_residual_connection_post_layernorm": when_set("a residual that is taken after the norm"),
    "decoder.use_rearrange_rope": when_set("weights whose rotary channels were reordered"),
    "decoder.rotary_pct": unless(1, feature="this spelling of partial_rotary_factor"),
    "decoder.emb_dropout_prob": unless(0, feature="dropout on the embedding"),
    "decoder.use_alibi_mask": when_set("ALiBi in this family"),
    "decoder.softmax_scale": when_set("another scale for attention's scores"),
    "decoder.return_extra_loss": unless(True, feature="dropping the balance loss, other than by a factor of 0,"),
    "decoder.return_hidden_states": when_set("a model without its head"),
    "decoder.moe_router_force_expert_balance": when_set("routing that ignores the router"),
    "decoder.moe_layer_freq": unless(1, feature="this spelling of decoder_sparse_step"),
    "decoder.llm_backend": when_set("another inference engine"),
}
