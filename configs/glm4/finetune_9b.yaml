# Fine-tunes GLM-4-9B-0414 on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config glm4/finetune_9b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: zai-org/GLM-4-9B-0414
output_dir: ./output/glm4_9b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Glm4Config
    vocab_size: 151552
    max_position_embeddings: 32768
    hidden_size: 4096
    num_hidden_layers: 40
    num_attention_heads: 32
    num_key_value_heads: 2
    intermediate_size: 13696
    rms_norm_eps: 1e-5

# The layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
runner_config:
  batch_size: 4
  gradient_accumulation_steps: 4

parallel:
  dataset_strategy: null
  enable_parallel_optimizer: False

parallel_config:
  data_parallel: 1
  model_parallel: 8
