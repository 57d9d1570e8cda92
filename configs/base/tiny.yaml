# Laid over a full-size recipe, this makes its tiny twin: ten steps from random weights on the shipped data.
# A twin trains with --device_target CPU, and is small enough for `mindtrain verify`.
run_mode: train
pretrained_model_dir: ""

model:
  model_config:
    vocab_size: 260
    hidden_size: 64
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    intermediate_size: 96

train_dataset:
  data_loader:
    data_files: ${recipe_dir}/../data/train.jsonl
    num_samples: 40
    handler: &handlers
      - type: AlpacaInstructDataHandler
        template: chat
        tokenizer:
          type: ByteTokenizer
      - type: PackingHandler
        seq_length: 160

do_eval: False  # a twin is quicker without
eval_dataset:
  data_loader:
    type: HFDataLoader
    path: json
    data_files: ${recipe_dir}/../data/eval.jsonl
    handler: *handlers

runner_config:
  epochs: 1
  batch_size: 1

lr_schedule:
  learning_rate: 1e-2
  lr_end: 1e-3

parallel:
  dataset_strategy: [[2, 1], [2, 1], [2, 1], [2, 1], [2, 1, 1, 1]]
  parallel_optimizer_config:
    parallel_optimizer_threshold: 1

parallel_config:
  data_parallel: 2
  model_parallel: 2
  pipeline_stage: 2
  micro_batch_num: 2

recompute_config:
  recompute: False
  select_recompute: False
