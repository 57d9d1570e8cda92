base_config: [../base/pangu_alpha_200b.yaml, ../base/pangu_alpha_predict.yaml]

parallel_config:
  pipeline_stage: 4
