base_config: [finetune_30b_a3b.yaml, ../base/tiny.yaml]
output_dir: ./output/qwen3_moe_tiny

model:
  model_config:
    num_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 32
    pp_interleave_num: null
    offset: 0

parallel_config:
  context_parallel: 1
  expert_parallel: 1
