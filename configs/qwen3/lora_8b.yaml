# Fine-tunes Qwen3-8B with LoRA on one Ascend card of 32 GB, at 4,096 tokens a row.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen3/lora_8b --chip Ascend910B4
base_config: [finetune_8b.yaml, ../base/lora.yaml]
output_dir: ./output/qwen3_8b_lora

use_parallel: False

runner_config:
  batch_size: 1
  gradient_accumulation_steps: 8
