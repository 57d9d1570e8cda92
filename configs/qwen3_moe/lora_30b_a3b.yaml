# Fine-tunes Qwen3-30B-A3B with LoRA, on its experts too, on two Ascend cards of 64 GB.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen3_moe/lora_30b_a3b
base_config: [finetune_30b_a3b.yaml, ../base/lora.yaml]
output_dir: ./output/qwen3_30b_a3b_lora

model:
  model_config:
    pp_interleave_num: 1
    offset: 0

runner_config:
  batch_size: 1

parallel_config:
  context_parallel: 1
  expert_parallel: 1
  pipeline_stage: 2
  micro_batch_num: 8
