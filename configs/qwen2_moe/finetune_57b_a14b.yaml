# Fine-tunes Qwen2-57B-A14B on 64 Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen2_moe/finetune_57b_a14b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: Qwen/Qwen2-57B-A14B-Instruct
output_dir: ./output/qwen2_moe_57b_a14b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Qwen2MoeConfig
    vocab_size: 151936
    max_position_embeddings: 32768
    hidden_size: 3584
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4
    intermediate_size: 18944
    rope_theta: 1000000
    num_experts: 64
    num_experts_per_tok: 8
    moe_intermediate_size: 2560
    shared_expert_intermediate_size: 20480

  model_config:
    # From here on is the layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
    pp_interleave_num: 4
    offset: [[0, 0, 0, 1], [1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0]]

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 4
  model_parallel: 4
  expert_parallel: 8
  pipeline_stage: 4
  micro_batch_num: 32
