# PanGu-alpha 2.6B in its original layout, which `set_parse` reports.
base_config: pangu_alpha.yaml
output_dir: ./output/pangu_alpha_2.6b

model:
  model_config:
    embedding_size: 2560
    num_layers: 32
    num_heads: 32
