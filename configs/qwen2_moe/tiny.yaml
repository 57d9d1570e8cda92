base_config: [finetune_57b_a14b.yaml, ../base/tiny.yaml]
output_dir: ./output/qwen2_moe_tiny

model:
  model_config:
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 32
    shared_expert_intermediate_size: 48
    pp_interleave_num: null
    offset: 0

parallel_config:
  expert_parallel: 2
