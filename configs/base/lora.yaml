# Laid over a recipe for full fine-tuning, this trains an adapter on every linear layer instead.
pet_config:
  pet_type: lora
  lora_rank: 8
  lora_alpha: 16
  target_modules: all-linear

optimizer:
  weight_decay: 0.0

lr_schedule:
  learning_rate: 1e-4
  lr_end: 1e-5

recompute_config:
  recompute: True
  select_recompute: False
