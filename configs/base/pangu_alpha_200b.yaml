# PanGu-alpha 200B in its original layout, which `set_parse` reports.
base_config: pangu_alpha.yaml
output_dir: ./output/pangu_alpha_200b

model:
  model_config:
    embedding_size: 16384
    num_layers: 64
    num_heads: 128

runner_config:
  batch_size: 1

lr_schedule:
  learning_rate: 6e-5
  lr_end: 6e-6

parallel_config:
  data_parallel: 16
  model_parallel: 8
  pipeline_stage: 16
  micro_batch_num: 32
  vocab_emb_dp: False
