# Pretrains PanGu-alpha 2.6B on 8 Ascend 910B cards.
base_config: ../base/pangu_alpha_2.6b.yaml

# The layout that `mindtrain plan` ranks first. Run that again for another number of cards.
recompute_config:
  recompute: False
