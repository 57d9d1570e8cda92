# Fine-tunes Qwen3-8B on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen3/finetune_8b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: Qwen/Qwen3-8B
output_dir: ./output/qwen3_8b

model:
  # Used only when pretrained_model_dir is empty. Otherwise its config.json says what the model is.
  fallback_config:
    type: Qwen3Config
    vocab_size: 151936
    hidden_size: 4096
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 12288
    rope_theta: 1000000

runner_config:
  gradient_accumulation_steps: 8
