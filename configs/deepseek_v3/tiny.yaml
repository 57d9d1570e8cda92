base_config: [finetune_671b.yaml, ../base/tiny.yaml]
output_dir: ./output/deepseek_v3_tiny

model:
  model_config:
    num_key_value_heads: null
    head_dim: null
    q_lora_rank: 24
    kv_lora_rank: 16
    qk_nope_head_dim: 16
    qk_rope_head_dim: 16
    v_head_dim: 16
    first_k_dense_replace: 1
    n_routed_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 32
    n_group: 4
    topk_group: 2
    offset: 0

parallel_config:
  expert_parallel: 2
