# Fine-tunes Llama 2 7B on eight Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config llama/finetune_llama2_7b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: meta-llama/Llama-2-7b-chat-hf
output_dir: ./output/llama2_7b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: LlamaConfig
    vocab_size: 32000
    max_position_embeddings: 4096
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    intermediate_size: 11008
    rms_norm_eps: 1e-5
    rope_theta: 10000

# The layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
runner_config:
  batch_size: 2

parallel:
  dataset_strategy: null
  parallel_optimizer_config:
    gradient_accumulation_shard: True

parallel_config:
  data_parallel: 4
  model_parallel: 1
  pipeline_stage: 2
  micro_batch_num: 32

recompute_config:
  select_recompute: [13, 0]  # layers of each stage
