base_config: [../base/pangu_alpha_368m.yaml, ../base/pangu_alpha_predict.yaml]
