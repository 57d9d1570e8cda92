# Fine-tunes Llama 3.2 11B Vision on eight Ascend 910B cards. docs/vision.md describes the data.
# Set pretrained_model_dir and annotation_file, then start with: mindtrain check --config mllama/finetune_11b
run_mode: finetune
seed: 0
output_dir: ./output/mllama_11b
pretrained_model_dir: meta-llama/Llama-3.2-11B-Vision-Instruct
load_checkpoint: ""  # empty: the weights in pretrained_model_dir
resume_training: False
only_save_strategy: False

model:
  arch:
    type: MllamaForConditionalGeneration
  # Used when pretrained_model_dir is empty or out of reach. Otherwise its config.json says what the model is.
  fallback_config:
    vision_model:
      model_config:
        image_size: 560
        patch_size: 14
        num_channels: 3
        max_num_tiles: 4
        supported_aspect_ratios: [[1, 1], [1, 2], [1, 3], [1, 4], [2, 1], [2, 2], [3, 1], [4, 1]]
        num_hidden_layers: 32
        num_global_layers: 8
        hidden_size: 1280
        num_attention_heads: 16
        intermediate_size: 5120
        hidden_act: gelu
        norm_eps: 1e-5
        intermediate_layers_indices: [3, 7, 15, 23, 30]  # the inputs of these layers
        vision_output_dim: 7680
    text_model:
      model_config:
        vocab_size: 128256
        num_layers: 40
        cross_attention_layers: [3, 8, 13, 18, 23, 28, 33, 38]
        hidden_size: 4096
        num_heads: 32
        n_kv_heads: 8
        intermediate_size: 14336
        rms_norm_eps: 1e-5
        theta: 500000
        max_position_embedding: 131072
        extend_method: LLAMA3
        scaling_factor:
          factor: 8
          low_freq_factor: 1
          high_freq_factor: 4
          original_max_position_embeddings: 8192

  model_config:
    type: MllamaConfig
    stage: 2  # 1 trains only the cross-attention layers of the text model
    freeze_vision: False
    seq_length: &seq_length 2048
    ignore_token_id: -100
    use_flash_attention: True
    compute_dtype: bfloat16
    layernorm_compute_type: float32
    softmax_compute_type: float32
    rotary_dtype: float32
    param_init_type: bfloat16  # of exported weights; updates are always float32
    is_dynamic: False

    # For generating text.
    batch_size: 1
    pad_token_id: 128004
    max_decode_length: 256
    do_sample: False
    top_k: 0
    top_p: 0.9
    repetition_penalty: 1
    use_past: False
    block_size: 16
    num_blocks: 512

    vision_model:
      arch:
        type: MllamaVisionModel
      model_config:
        type: MllamaVisionConfig
        model_type: mllama_vision_model
        # For MindFormers only; they change nothing here.
        length_penalty: 1.0
        min_length: 0
        max_length: 20

    text_model:
      arch:
        type: MllamaForCausalLM
      model_config:
        type: MllamaTextConfig
        bos_token_id: 128000
        eos_token_id: 128009
        pad_token_id: 128004
        do_sample: False
        checkpoint_name_or_path: ""
        # For MindFormers only; they change nothing here.
        image_token_index: 128256
        output_attentions: False
        output_hidden_states: False
        use_past_shard: False

train_dataset: &train_dataset
  data_loader:
    type: BaseMultiModalDataLoader
    annotation_file: ./conversations.json
    shuffle: True
  tokenizer:
    type: MllamaTokenizer
    vocab_file: ""  # empty: the tokenizer of pretrained_model_dir
    pad_token: <|finetune_right_pad_id|>
    add_bos_token: True
  modal_to_text_transform:
    type: BaseXModalToTextTransform
    max_length: *seq_length
    model_transform_template:
      type: MllamaProcessor
      mode: train
      max_num_images: 1
      image_mean: [0.48145466, 0.4578275, 0.40821073]
      image_std: [0.26862954, 0.26130258, 0.27577711]
      # For MindFormers only; they change nothing here.
      add_special_tokens: True
      ignore_token_id: -100
      output_columns: &columns
        [input_ids, labels, pixel_values, aspect_ratio_mask, aspect_ratio_ids, cross_attention_mask]
  drop_remainder: True
  repeat: 1
  num_parallel_workers: 4
  python_multiprocessing: False
  prefetch_size: 2
  numa_enable: False
  # For MindFormers only; they change nothing here.
  construct_args_key: *columns
  batch_size: 1
  seed: 0

train_dataset_task:
  type: ModalToTextSFTDataset
  dataset_config: *train_dataset

trainer:
  type: ContrastiveLanguageImagePretrainTrainer
  model_name: mllama

runner_config:
  epochs: 1
  batch_size: 2
  sink_mode: True
  sink_size: 1

runner_wrapper:
  type: MFTrainOneStepCell
  scale_sense: 1.0
  use_clip_grad: True

optimizer:
  type: AdamW
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.0

lr_schedule:
  type: CosineWithWarmUpLR
  learning_rate: 5e-6
  lr_end: 5e-7
  warmup_ratio: 0.03
  total_steps: -1

callbacks:
  - type: MFLossMonitor
  - type: CheckpointMonitor
    prefix: mllama
    save_checkpoint_steps: 2000
    keep_checkpoint_max: 2
    integrated_save: False
    async_save: False
  - type: ObsMonitor

context:
  mode: 0
  device_target: Ascend
  device_id: 0
  max_device_memory: 59GB
  max_call_depth: 10000
  ascend_config:
    precision_mode: must_keep_origin_dtype

use_parallel: True
parallel:
  parallel_mode: 1
  gradients_mean: False
  full_batch: False  # each rank decodes only its own images
  search_mode: sharding_propagation
  enable_alltoall: False
  enable_parallel_optimizer: False

# The layout that `mindtrain plan` ranks first. Run that again for another model or number of cards.
parallel_config:
  data_parallel: 1
  model_parallel: 8
  pipeline_stage: 1
  micro_batch_num: 2  # used only with a pipeline
  use_seq_parallel: True
  vocab_emb_dp: False
micro_batch_interleave_num: 1

recompute_config:
  recompute: False
  select_recompute: False
  mp_comm_recompute: True
  parallel_optimizer_comm_recompute: False
  recompute_slice_activation: True

auto_trans_ckpt: True  # for MindFormers only
