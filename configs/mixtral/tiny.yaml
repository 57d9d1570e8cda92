base_config: [finetune_8x7b.yaml, ../base/tiny.yaml]
output_dir: ./output/mixtral_tiny

model:
  model_config:
    num_local_experts: 4
    sliding_window: 24
    pp_interleave_num: null

parallel_config:
  context_parallel: 1
  expert_parallel: 2
