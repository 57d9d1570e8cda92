# Fine-tunes Qwen3-30B-A3B on 32 Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config qwen3_moe/finetune_30b_a3b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: Qwen/Qwen3-30B-A3B
output_dir: ./output/qwen3_30b_a3b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: Qwen3MoeConfig
    vocab_size: 151936
    max_position_embeddings: 40960
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    intermediate_size: 6144
    rope_theta: 1000000
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: True

  model_config:
    moe_grouped_gemm: True
    gated_linear_unit: True
    router_dense_type: float32
    # These two keep the router as it was pretrained.
    moe_router_pre_softmax: True
    routed_scaling_factor: 1.0
    moe_token_drop_policy: probs  # applies once capacity_factor is set
    moe_router_load_balancing_type: seq_aux_loss
    router_aux_loss_coef: 0.001
    moe_aux_loss_coeff: 0.001     # wins over router_aux_loss_coef
    # From here on is a layout that `mindtrain rehearse` shows to fit. Run `mindtrain plan` for another model or cluster.
    pp_interleave_num: 4
    offset: [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, -2]]  # the head does the work of two layers

runner_config:
  batch_size: 4

parallel:
  dataset_strategy: null

parallel_config:
  data_parallel: 1
  context_parallel: 8
  model_parallel: 1
  expert_parallel: 8
  pipeline_stage: 4
  micro_batch_num: 8
