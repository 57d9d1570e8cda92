# Tunes a real model with LoRA on a laptop, and reports its loss on held-out instructions as it goes.
base_config: finetune_smollm2_135m.yaml
output_dir: ./output/smollm2_135m_lora

pet_config:
  pet_type: lora
  lora_rank: 8
  lora_alpha: 16
  target_modules: [q_proj, v_proj]

eval_step_interval: 5
eval_dataset:
  data_loader:
    type: HFDataLoader
    path: json
    data_files: ${recipe_dir}/../data/eval.jsonl
    handler:
      - type: AlpacaInstructDataHandler
        template: chat
      - type: PackingHandler

lr_schedule:
  learning_rate: 1e-3
