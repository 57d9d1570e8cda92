# Trains a reward model from Bloom-7B1 on eight Ascend cards of 32 GB.
# Set the two dataset_dir keys, then start with: mindtrain check --config bloom/reward_7b
run_mode: finetune
seed: 0
output_dir: ./output/bloom_reward_7b
pretrained_model_dir: bigscience/bloom-7b1
load_checkpoint: ""  # empty: checkpoint_name_or_path, or else the weights in pretrained_model_dir
src_strategy_path_or_dir: ""
resume_training: False
only_save_strategy: False
remote_save_url: ""

model:
  arch:
    type: BloomRewardModel
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    vocab_size: 250880
    hidden_size: 4096
    num_layers: 30
    num_heads: 32
    expand_ratio: 4
  model_config:
    type: BloomConfig
    checkpoint_name_or_path: ""
    seq_length: 1024
    hidden_act: gelu  # as pretrained
    hidden_dropout_rate: 0.1
    attention_dropout_rate: 0.1
    initializer_range: 0.02
    compute_dtype: float16
    layernorm_compute_type: float32
    softmax_compute_type: float16
    embedding_init_type: float32
    param_init_type: float16  # of exported weights; updates are always float32
    use_seq_parallel: True
    use_select_recompute: False
    # For generating text with arch.type BloomForCausalLM.
    bos_token_id: 1
    eos_token_id: 2
    max_decode_length: 1024
    repetition_penalty: 1.0
    top_k: 5
    top_p: 1.0

processor:
  type: BloomProcessor
  return_tensors: ms
  tokenizer:
    type: BloomTokenizer

train_dataset: &train_dataset
  data_loader:
    type: MindDataset
    dataset_dir: ./pairs/train  # from `mindtrain prepare pairs`; or a JSON lines file
    shuffle: True
  input_columns: &stored
    [chosen_input_ids, chosen_attention_mask, rejected_input_ids, rejected_attention_mask, position_id, loss_mask, end_ind]
  output_columns: &merged [input_ids, position_id, attention_mask, loss_mask, end_ind]
  pad_token_id: 2
  batch_size: 4
  drop_remainder: True
  repeat: 1
  num_parallel_workers: 8
  python_multiprocessing: False
  prefetch_size: 2
  numa_enable: False

train_dataset_task:
  type: RewardModelDataset
  dataset_config: *train_dataset

do_eval: True
eval_step_interval: 500
eval_dataset: &eval_dataset
  data_loader:
    type: MindDataset
    dataset_dir: ./pairs/eval
    shuffle: False
  input_columns: *stored
  output_columns: *merged
  pad_token_id: 2
  batch_size: 4
  drop_remainder: False
  repeat: 1
  num_parallel_workers: 8
  python_multiprocessing: False
  prefetch_size: 2
  numa_enable: False

eval_dataset_task:
  type: RewardModelDataset
  dataset_config: *eval_dataset

auto_tune: False
filepath_prefix: ./output/bloom_reward_7b/autotune
autotune_per_step: 10

trainer:
  type: CausalLanguageModelingTrainer
  model_name: bloom_reward

runner_config:
  epochs: 1
  batch_size: 4  # pairs
  sink_mode: True
  sink_size: 2
  per_epoch_size: 2

runner_wrapper:
  type: MFTrainOneStepCell
  use_clip_grad: True
  scale_sense:
    type: DynamicLossScaleUpdateCell
    loss_scale_value: 65536
    scale_factor: 2
    scale_window: 1000

optimizer:
  type: FP32StateAdamWeightDecay
  beta1: 0.9
  beta2: 0.95
  eps: 1e-8
  weight_decay: 0.0

lr_schedule:
  type: constant_with_warmup
  learning_rate: 5e-6
  warmup_steps: 100
  warmup_lr_init: 0.0

callbacks:
  - type: MFLossMonitor
  - type: CheckpointMonitor
    prefix: reward
    save_checkpoint_steps: 500
    keep_checkpoint_max: 2
    integrated_save: False
    async_save: False
  - type: ObsMonitor

context:
  mode: 0
  device_target: Ascend
  device_id: 0
  max_device_memory: 31GB
  graph_kernel_flags: --enable_parallel_fusion=true  # read at jit_level O1
  save_graphs: False
  save_graphs_path: ./graph

use_parallel: True
parallel:
  parallel_mode: 1
  gradients_mean: False
  loss_repeated_mean: True
  full_batch: True
  search_mode: sharding_propagation
  enable_parallel_optimizer: False
  parallel_optimizer_config:
    gradient_accumulation_shard: False
  strategy_ckpt_save_file: ./strategy.ckpt

parallel_config:
  data_parallel: 1
  model_parallel: 8
  pipeline_stage: 1
  micro_batch_num: 1
  vocab_emb_dp: False
micro_batch_interleave_num: 1

recompute_config:
  recompute: False
  mp_comm_recompute: True
  parallel_optimizer_comm_recompute: False
  recompute_slice_activation: False

profile: False
profile_start_step: 5
profile_stop_step: 8
profile_memory: False

# For MindFormers only; they change nothing here.
auto_trans_ckpt: False
moe_config: {expert_num: 1, num_experts_chosen: 1, capacity_factor: 1.0, aux_loss_factor: 0.0}
