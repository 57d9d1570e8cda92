# Pretrains PanGu-alpha 368M on 8 Ascend 910B cards.
base_config: ../base/pangu_alpha_368m.yaml

# The layout that `mindtrain plan` ranks first. Run that again for another number of cards.
recompute_config:
  recompute: False
