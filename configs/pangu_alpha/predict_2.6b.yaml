base_config: [../base/pangu_alpha_2.6b.yaml, ../base/pangu_alpha_predict.yaml]
