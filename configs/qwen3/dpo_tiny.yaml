# The tiny twin of dpo_8b: a few steps from random weights on the shipped pairs.
base_config: [dpo_8b.yaml, tiny.yaml]
output_dir: ./output/qwen3_dpo_tiny

train_dataset:
  data_loader:
    data_files: ${recipe_dir}/../data/preferences/train.jsonl
    handler: &handlers
      - type: AlpacaInstructDataHandler
        template: chat
        tokenizer:
          type: ByteTokenizer
      - type: PackingHandler
        seq_length: 320

eval_dataset:
  data_loader:
    data_files: ${recipe_dir}/../data/preferences/eval.jsonl
    handler: *handlers

lr_schedule:
  learning_rate: 1e-3
  lr_end: 1e-4
