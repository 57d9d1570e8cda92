# The tiny twin of finetune_11b: ten steps from random weights on the shipped pictures.
# It trains with --device_target CPU, and is small enough for `mindtrain verify`.
base_config: finetune_11b.yaml
run_mode: train
pretrained_model_dir: ""
output_dir: ./output/mllama_tiny

model:
  model_config:
    seq_length: 64
    pad_token_id: 324
    vision_model:
      model_config:
        image_size: 16
        patch_size: 8
        num_hidden_layers: 2
        num_global_layers: 1
        hidden_size: 32
        num_attention_heads: 4
        intermediate_size: 48
        intermediate_layers_indices: [1, 2]
        vision_output_dim: 96
    text_model:
      model_config:
        vocab_size: 576
        num_layers: 2
        cross_attention_layers: [1]
        hidden_size: 64
        num_heads: 4
        n_kv_heads: 2
        intermediate_size: 96
        bos_token_id: 320
        eos_token_id: 329
        pad_token_id: 324

train_dataset:
  data_loader:
    annotation_file: ${recipe_dir}/pictures/train.json
  tokenizer: &tokenizer
    type: MllamaTokenizer
    vocab_file: ${recipe_dir}/pictures/tokenizer.model
  modal_to_text_transform: &transform
    type: BaseXModalToTextTransform
    max_length: 64
    model_transform_template:
      type: MllamaProcessor
      max_num_images: 2
      image_size: 16

do_eval: False  # a twin is quicker without
eval_dataset:
  data_loader:
    type: BaseMultiModalDataLoader
    annotation_file: ${recipe_dir}/pictures/eval.json
  tokenizer: *tokenizer
  modal_to_text_transform: *transform

eval_dataset_task:
  type: ModalToTextSFTDataset

runner_config:
  batch_size: 2

lr_schedule:
  learning_rate: 1e-2
  lr_end: 1e-3

parallel:
  enable_parallel_optimizer: True
  parallel_optimizer_config:
    parallel_optimizer_threshold: 1

parallel_config:
  data_parallel: 2
  model_parallel: 2

recompute_config:
  recompute: True
