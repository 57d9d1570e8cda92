# Pretrains PanGu-alpha 13B on 8 Ascend 910B cards.
base_config: ../base/pangu_alpha_13b.yaml

# The layout that `mindtrain plan` ranks first. Run that again for another number of cards.
runner_config:
  batch_size: 2
  gradient_accumulation_steps: 4

parallel:
  enable_parallel_optimizer: False

parallel_config:
  vocab_emb_dp: False

recompute_config:
  recompute: False
