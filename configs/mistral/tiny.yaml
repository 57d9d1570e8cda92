base_config: [finetune_7b.yaml, ../base/tiny.yaml]
output_dir: ./output/mistral_tiny

model:
  model_config:
    sliding_window: 24
