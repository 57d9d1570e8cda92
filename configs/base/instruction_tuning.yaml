# What the full-size instruction-tuning recipes share. It has no model, so it does not run alone.
run_mode: finetune
seed: 0
output_dir: ./output
load_checkpoint: ""  # empty: the weights in pretrained_model_dir
resume_training: False
predict_template: chat  # as in training

model:
  model_config:
    compute_dtype: bfloat16
    layernorm_compute_dtype: float32
    softmax_compute_dtype: float32
    rotary_dtype: float32
    params_dtype: bfloat16  # of exported weights; updates are always float32
    offset: 0
    qkv_concat: True
    input_sliced_sig: True

train_dataset: &train_dataset
  data_loader:
    type: HFDataLoader
    load_func: load_dataset
    path: json
    data_files: ./instructions.json
    split: train
    shuffle: True
    handler:
      - type: AlpacaInstructDataHandler
        template: chat
        seq_length: &seq_length 4096
        padding: False
        tokenizer:
          trust_remote_code: False
          padding_side: right
      - type: PackingHandler
        seq_length: *seq_length
        pack_strategy: pack
  input_columns: &columns [input_ids, labels, loss_mask, position_ids, attention_mask]
  construct_args_key: *columns
  seed: 0
  drop_remainder: True
  prefetch_size: 2
  numa_enable: False

train_dataset_task:
  type: CausalLanguageModelDataset
  dataset_config: *train_dataset

trainer:
  type: CausalLanguageModelingTrainer
  model_name: llm

runner_config:
  epochs: 2
  batch_size: 1
  sink_mode: True
  sink_size: 1

runner_wrapper:
  type: MFTrainOneStepCell
  scale_sense: 1.0
  use_clip_grad: True

optimizer:
  type: AdamW
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1

lr_schedule:
  type: CosineWithWarmUpLR
  learning_rate: 1e-5
  lr_end: 1e-6
  warmup_ratio: 0.03
  total_steps: -1

callbacks:
  - type: MFLossMonitor
  - type: CheckpointMonitor
    prefix: sft
    save_checkpoint_steps: 500
    keep_checkpoint_max: 2
    integrated_save: False
    async_save: False

context:
  mode: 0
  device_target: Ascend
  max_device_memory: 58GB
  memory_optimize_level: O1
  save_graphs: False
  save_graphs_path: ./graph
  jit_config:
    jit_level: O0
  ascend_config:
    parallel_speed_up_json_path: ""

use_parallel: True
parallel:
  parallel_mode: 1
  gradients_mean: False
  full_batch: False
  dataset_strategy: [[2, 1], [2, 1], [2, 1], [2, 1], [2, 1, 1, 1]]
  search_mode: sharding_propagation
  enable_alltoall: True
  enable_parallel_optimizer: True
  parallel_optimizer_config:
    gradient_accumulation_shard: False
    parallel_optimizer_threshold: 64
  strategy_ckpt_config:
    save_file: ./strategy.ckpt
    only_trainable_params: False

parallel_config:
  data_parallel: 2
  model_parallel: 4
  context_parallel: 1
  pipeline_stage: 1
  micro_batch_num: 1
  use_seq_parallel: True
  vocab_emb_dp: False
micro_batch_interleave_num: 1

recompute_config:
  recompute: False
  select_recompute: False
  mp_comm_recompute: True
  parallel_optimizer_comm_recompute: False
  recompute_slice_activation: False

profile: False
profile_start_step: 5
profile_stop_step: 8
init_start_profile: False
profile_communication: False
profile_memory: False

# For MindFormers only; they change nothing here.
use_legacy: False
auto_trans_ckpt: True
load_ckpt_format: safetensors
