base_config: [../base/pangu_alpha_13b.yaml, ../base/pangu_alpha_predict.yaml]
