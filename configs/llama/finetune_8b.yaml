# Fine-tunes Llama 3.1 8B on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config llama/finetune_8b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: meta-llama/Llama-3.1-8B-Instruct
output_dir: ./output/llama_8b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: LlamaConfig
    vocab_size: 128256
    max_position_embeddings: 131072
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 14336
    rms_norm_eps: 1e-5
    rope_theta: 500000
    rope_scaling:
      rope_type: llama3
      factor: 8
      low_freq_factor: 1
      high_freq_factor: 4
      original_max_position_embeddings: 8192

# The layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
runner_config:
  batch_size: 2

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 8
  model_parallel: 1

recompute_config:
  recompute: [10]  # layers
  select_recompute: True
