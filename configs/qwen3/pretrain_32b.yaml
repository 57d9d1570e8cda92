# Pretrains Qwen3-32B from random weights on 32 Ascend 910B cards, with the layout of finetune_32b.yaml.
# Set dataset_dir, then start with: mindtrain check --config qwen3/pretrain_32b
base_config: finetune_32b.yaml
run_mode: train
pretrained_model_dir: ""
output_dir: ./output/qwen3_32b_pretraining
predict_template: none

model:
  model_config:
    seq_length: 4096

train_dataset:
  data_loader:
    type: MindDataset
    dataset_dir: ./corpus  # from `mindtrain prepare corpus --tokenizer Qwen/Qwen3-32B --seq_length 4096`
    # These are the other loader's keys.
    load_func: null
    path: null
    data_files: null
    split: null
    handler: null
  input_columns: [input_ids]
  eod_reset: True

runner_config:
  epochs: 1

lr_schedule:
  learning_rate: 1.5e-4
  lr_end: 1.5e-5
  warmup_ratio: 0.01

callbacks:
  - type: MFLossMonitor
  - type: CheckpointMonitor
    prefix: pretraining
    save_checkpoint_steps: 1000
    keep_checkpoint_max: 2
