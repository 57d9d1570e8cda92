base_config: [finetune_7b.yaml, ../base/tiny.yaml]
output_dir: ./output/qwen2_tiny
