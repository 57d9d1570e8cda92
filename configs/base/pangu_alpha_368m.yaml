# PanGu-alpha 368M in its original layout, which `set_parse` reports.
base_config: pangu_alpha.yaml
output_dir: ./output/pangu_alpha_368m

model:
  model_config:
    embedding_size: 1280
    num_layers: 16
    num_heads: 32

lr_schedule:
  learning_rate: 1e-4
