# PanGu-alpha 13B in its original layout, which `set_parse` reports.
base_config: pangu_alpha.yaml
output_dir: ./output/pangu_alpha_13b

model:
  model_config:
    embedding_size: 5120
    num_layers: 40
    num_heads: 40

parallel_config:
  data_parallel: 1
  model_parallel: 8
