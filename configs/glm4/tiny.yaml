base_config: [finetune_9b.yaml, ../base/tiny.yaml]
output_dir: ./output/glm4_tiny

runner_config:
  gradient_accumulation_steps: 1

parallel:
  enable_parallel_optimizer: True
