base_config: [finetune_106b_a12b.yaml, ../base/tiny.yaml]
output_dir: ./output/glm4_moe_tiny

model:
  model_config:
    n_routed_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 32
    use_qk_norm: True
    pp_interleave_num: null
    offset: 0

parallel_config:
  expert_parallel: 2
