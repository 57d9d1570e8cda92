# Fine-tunes Qwen3-8B on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen3/finetune_8b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: Qwen/Qwen3-8B
output_dir: ./output/qwen3_8b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Qwen3Config
    vocab_size: 151936
    max_position_embeddings: 40960
    hidden_size: 4096
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 12288
    rope_theta: 1000000

# The layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
runner_config:
  batch_size: 2

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 8
  model_parallel: 1

recompute_config:
  recompute: [16]  # layers
  select_recompute: True
