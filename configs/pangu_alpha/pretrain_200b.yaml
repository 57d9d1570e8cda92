# Pretrains PanGu-alpha 200B on 2,048 Ascend 910B cards.
base_config: ../base/pangu_alpha_200b.yaml

# The layout that `mindtrain plan` ranks first. Run that again for another number of cards.
model:
  model_config:
    pp_interleave_num: 4

runner_config:
  batch_size: 2

parallel_config:
  micro_batch_num: 16

recompute_config:
  recompute: False
