# Fine-tunes Qwen3-32B on 32 Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen3/finetune_32b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: Qwen/Qwen3-32B
output_dir: ./output/qwen3_32b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Qwen3Config
    vocab_size: 151936
    max_position_embeddings: 40960
    hidden_size: 5120
    num_hidden_layers: 64
    num_attention_heads: 64
    num_key_value_heads: 8
    intermediate_size: 25600
    head_dim: 128
    rope_theta: 1000000

  model_config:
    # From here on is a layout that `mindtrain rehearse` shows to fit. Run `mindtrain plan` for another model or cluster.
    pp_interleave_num: 3
    offset: [[0, 1], [1, 1], [1, 0]]

runner_config:
  batch_size: 2

parallel:
  dataset_strategy: null
  parallel_optimizer_config:
    gradient_accumulation_shard: True

parallel_config:
  data_parallel: 2
  model_parallel: 8
  pipeline_stage: 2
  micro_batch_num: 16

recompute_config:
  recompute: [[1, 0], [0, 0], [0, 0]]
  select_recompute: [[10, 3], [11, 0], [11, 0]]
