# Fine-tunes Qwen2.5-7B on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen2/finetune_7b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: Qwen/Qwen2.5-7B-Instruct
output_dir: ./output/qwen2_7b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Qwen2Config
    vocab_size: 152064
    max_position_embeddings: 32768
    hidden_size: 3584
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4
    intermediate_size: 18944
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
  recompute: [7]
  select_recompute: True
