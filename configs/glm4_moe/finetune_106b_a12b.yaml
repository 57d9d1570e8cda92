# Fine-tunes GLM-4.5-Air on 128 Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config glm4_moe/finetune_106b_a12b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: zai-org/GLM-4.5-Air
output_dir: ./output/glm4_moe_106b_a12b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Glm4MoeConfig
    vocab_size: 151552
    max_position_embeddings: 131072
    hidden_size: 4096
    num_hidden_layers: 46
    num_attention_heads: 96
    num_key_value_heads: 8
    intermediate_size: 10944
    head_dim: 128
    attention_bias: True
    rope_theta: 1000000
    n_routed_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 1408

  model_config:
    # From here on is the layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
    pp_interleave_num: 4
    offset: [[0, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0]]

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 4
  model_parallel: 4
  expert_parallel: 8
  pipeline_stage: 8
  micro_batch_num: 64
