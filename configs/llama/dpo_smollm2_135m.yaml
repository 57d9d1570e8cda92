# Aligns a real model on a laptop: SmolLM2-135M-Instruct, with DPO on the shipped pairs.
# scripts/tune_and_align.py runs it on the result of finetune_smollm2_135m.
base_config: finetune_smollm2_135m.yaml
output_dir: ./output/smollm2_135m_dpo

task:
  type: dpo

train_dataset:
  data_loader:
    data_files: ${recipe_dir}/../data/preferences/train.jsonl
    shuffle: True
    num_samples: 32

eval_dataset:
  data_loader:
    type: HFDataLoader
    path: json
    data_files: ${recipe_dir}/../data/preferences/eval.jsonl
    handler:
      - type: AlpacaInstructDataHandler
        template: chat
      - type: PackingHandler

lr_schedule:
  learning_rate: 1e-5
