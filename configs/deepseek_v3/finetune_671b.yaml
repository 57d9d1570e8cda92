# Fine-tunes DeepSeek-V3 on 512 Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config deepseek_v3/finetune_671b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: deepseek-ai/DeepSeek-V3
output_dir: ./output/deepseek_v3_671b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: DeepseekV3Config
    vocab_size: 129280
    max_position_embeddings: 163840
    hidden_size: 7168
    num_hidden_layers: 61
    num_attention_heads: 128
    intermediate_size: 18432
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    first_k_dense_replace: 3
    n_routed_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 2048
    n_group: 8
    topk_group: 4
    routed_scaling_factor: 2.5
    rope_scaling:
      rope_type: yarn
      factor: 40
      original_max_position_embeddings: 4096
      mscale: 1
      mscale_all_dim: 1

  model_config:
    num_nextn_predict_layers: 1  # keeps the module for speculative decoding in step with the model
    mtp_loss_factor: 0.1
    # From here on is a layout that `mindtrain rehearse` shows to fit. Run `mindtrain plan` for another model or cluster.
    offset: [1, 0, 1, 0]

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 16
  model_parallel: 8
  expert_parallel: 128
  pipeline_stage: 4
  micro_batch_num: 64

recompute_config:
  recompute: [4, 0, 0, 0]
  select_recompute: [16, 0, 0, 0]
