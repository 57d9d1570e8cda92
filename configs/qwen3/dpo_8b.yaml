# Aligns Qwen3-8B on preference pairs with DPO, on eight Ascend 910B cards. All else is as in instruction tuning.
# Set data_files, and load_checkpoint if you have fine-tuned it, then start with: mindtrain check --config qwen3/dpo_8b
base_config: finetune_8b.yaml
output_dir: ./output/qwen3_8b_dpo

task:
  type: dpo  # or orpo, simpo or reward; docs/alignment.md has their keys

train_dataset:
  data_loader:
    data_files: ./preferences.jsonl

runner_config:
  epochs: 1

lr_schedule:
  learning_rate: 5e-7
  lr_end: 5e-8
  warmup_ratio: 0.1
