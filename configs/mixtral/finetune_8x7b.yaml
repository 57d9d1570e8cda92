# Fine-tunes Mixtral 8x7B on 32 Ascend 910B cards.
# Set pretrained_model_dir and data_files, then start with: mindtrain check --config mixtral/finetune_8x7b
base_config: ../base/instruction_tuning.yaml
pretrained_model_dir: mistralai/Mixtral-8x7B-Instruct-v0.1
output_dir: ./output/mixtral_8x7b

model:
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    type: MixtralConfig
    vocab_size: 32000
    max_position_embeddings: 32768
    hidden_size: 4096
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 14336
    num_local_experts: 8
    num_experts_per_tok: 2
    router_aux_loss_coef: 0.02

  model_config:
    # transformers' 0.02 is for a mean over layers that is 2 when balanced. Here 32 layers are summed, at 1 each.
    moe_aux_loss_coeff: 0.00125
    # From here on is the layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
    pp_interleave_num: 4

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
  micro_batch_num: 16

recompute_config:
  recompute: [[2, 2, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
  select_recompute: True
