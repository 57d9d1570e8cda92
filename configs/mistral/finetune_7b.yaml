# Fine-tunes Mistral 7B on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config mistral/finetune_7b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: mistralai/Mistral-7B-Instruct-v0.1
output_dir: ./output/mistral_7b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: MistralConfig
    vocab_size: 32000
    max_position_embeddings: 32768
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 14336
    rms_norm_eps: 1e-5
    sliding_window: 4096

# The layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
runner_config:
  batch_size: 2

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 8
  model_parallel: 1

recompute_config:
  recompute: [1]
  select_recompute: True
