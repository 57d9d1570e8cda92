"""MindFormers' keys for the run: the top level, the device, the layout, the update and the callbacks."""

from mindtrain.config.upstream.pending import Pending, each, unless, when_set

_SCHEDULE_WINS = "`lr_schedule` sets the rate, as in MindFormers."
_FROM_THE_JOB = "It is worked out from the job, as in MindFormers."
_PER_TOKEN = "The loss is always a mean over all of a step's targets."
_EVERY_FIGURE = "Each part of the loss is always logged."
_ALWAYS_CHECKED = (
    "Every step is checked. One that is not finite is skipped, and `runner_config.max_non_finite_steps` ends the run."
)
_OWN_RECORDS = (
    "It only adds to MindFormers' logs. `metrics.jsonl` and TensorBoard have each step's loss, norm and rate."
)
_ONE_FORMAT = "Checkpoints are always safetensors."
_SAVED_ONCE = "Each slice is always saved once."
_NO_BINDING = "Threads are not bound to cores. Use msrun's `--bind_core`, or `taskset`."
_THEIR_INFERENCE = "It tunes MindFormers' own inference kernels, which are not used."
_UNREAD = "MindFormers does not read it either."
_SCHEDULES = (
    "ConstantWarmUpLR", "LinearWithWarmUpLR", "CosineWithWarmUpLR", "CosineWithRestartsAndWarmUpLR",
    "PolynomialWithWarmUpLR",
)  # fmt: skip
_OF_THE_JOB = (
    "learning_rate", "micro_batch_num", "micro_batch_interleave_num", "gradient_accumulation_steps", "origin_epochs",
    "dataset_size", "initial_epoch", "initial_step", "global_batch_size",
)  # fmt: skip
_OF_SUMMARIES = (
    "summary_dir", "collect_freq", "collect_specified_data", "keep_default_action", "custom_lineage_data",
    "collect_tensor_freq", "max_file_size", "export_options",
)  # fmt: skip

WITHOUT_EFFECT = {
    "use_legacy": "There is one model stack.",
    "auto_trans_ckpt": "Weights are always sliced for the current layout as they load.",
    "transform_process_num": "Weights need no conversion step.",
    "load_ckpt_format": "The format is read from the files.",
    **each("Each rank reads its own slices of the weights, after compiling.", "", "load_ckpt_async", "balanced_load"),
    "resume_by_last_timestamp_ckpt": "A run always resumes from the newest checkpoint that verifies.",
    "use_graceful_exit": "A stop signal always saves a checkpoint first.",
    "use_legacy_format": _ONE_FORMAT,
    "remove_redundancy": _SAVED_ONCE,
    "modal_type": "A prompt's record says whether it has pictures.",
    "save_file": "Answers are always written to `predictions.jsonl`.",
    "layer_decay": "Only matters with `layer_scale`.",
    "lr_scale_factor": "Only matters with `lr_scale`.",
    "calculate_per_token_loss": _PER_TOKEN,
    "print_separate_loss": _EVERY_FIGURE,
    "check_for_nan_in_loss_and_grad": _ALWAYS_CHECKED,
    **each(_OWN_RECORDS, "", "monitor_config", "print_expert_load"),
    "trainer.model_name": "A label; `model` decides the network.",
    "runner_config.per_epoch_size": "Obsolete in MindFormers too; `sink_size` replaces it.",
    "runner_config.num_classes": "It is for MindFormers' image classifiers.",
    **each(
        "An adapter is computed in the model's `compute_dtype`, and updated in float32.",
        "pet_config",
        "param_init_type",
        "compute_dtype",
    ),
    # The device.
    "context.enable_graph_kernel": "`context.jit_config.jit_level` decides whether operators are fused: O1 does.",
    "exclude_cann_cpu": _NO_BINDING,
    **each(_NO_BINDING, "context", "affinity_cpu_list", "affinity_config", "exclude_cann_cpu"),
    **each(_THEIR_INFERENCE, "", "kernel_launch_group", "postprocess_use_numpy"),
    **each(_THEIR_INFERENCE, "context", "infer_boost", "jit_config.infer_boost", "postprocess_use_numpy"),
    # The layout.
    **each(_FROM_THE_JOB, "parallel", "device_num", "pipeline_stages"),
    "parallel_config.gradient_aggregation_group": "MindSpore sends each weight's gradient by itself.",
    "parallel_config.optimizer_shard": "Obsolete in MindFormers too; `parallel.enable_parallel_optimizer` replaces it.",
    "parallel_config.mem_coeff": "It weighs memory in the search for a matmul's split, and each layer states its own.",
    "parallel_config.seq_split_num": "A pipeline passes whole rows. The results are the same, but it keeps more.",
    **each(
        "Context parallelism always exchanges tokens for heads, as Ulysses does. The results are the same.",
        "parallel_config",
        "context_parallel_algo",
        "ulysses_degree_in_cp",
    ),
    **each(
        "It picks MindFormers' operators by name, to trade time for memory. The results are the same.",
        "recompute_config",
        "select_comm_recompute",
        "select_recompute_exclude",
        "select_comm_recompute_exclude",
    ),
    # The update.
    "AdamW.learning_rate": _SCHEDULE_WINS,
    "FP32StateAdamWeightDecay.learning_rate": _SCHEDULE_WINS,
    "Muon.learning_rate": _SCHEDULE_WINS,
    "AdamW.use_fused": "The fused kernel is used wherever it exists.",
    "ConstantWarmUpLR.lr_end": _UNREAD,
    "LinearWithWarmUpLR.lr_end": _UNREAD,
    "MFTrainOneStepCell.enable_check_overflow": _ALWAYS_CHECKED,
    "MFTrainOneStepCell.calculate_per_token_loss": _PER_TOKEN,
    "MFTrainOneStepCell.print_separate_loss": _EVERY_FIGURE,
    "MFTrainOneStepCell.local_norm": _OWN_RECORDS,
    "MFTrainOneStepCell.micro_batch_num": _FROM_THE_JOB,
    "MFTrainOneStepCell.global_norm_spike_threshold": "Only matters with `use_skip_data_by_global_norm`.",
    # The callbacks.
    **each(_FROM_THE_JOB, "MFLossMonitor", *_OF_THE_JOB),
    "MFLossMonitor.calculate_per_token_loss": _PER_TOKEN,
    "MFLossMonitor.print_separate_loss": _EVERY_FIGURE,
    "MFLossMonitor.check_for_nan_in_loss_and_grad": _ALWAYS_CHECKED,
    **each(_OWN_RECORDS, "SummaryMonitor", *_OF_SUMMARIES),
    **each(_OWN_RECORDS, "TrainingStateMonitor", "config", "step_interval"),
    **each(_ONE_FORMAT, "CheckpointMonitor", "checkpoint_format", "use_legacy_format"),
    "CheckpointMonitor.remove_redundancy": _SAVED_ONCE,
    "CheckpointMonitor.global_batch_size": _FROM_THE_JOB,
    "CheckpointMonitor.exception_save": "A run that fails saves its weights wherever the ranks still can.",
    **each(
        "`mindtrain export` writes the weights alone.",
        "CheckpointMonitor",
        "save_network_params",
        "save_trainable_params",
    ),
}

_SKIPPING = when_set("skipping a step for the size of its gradient")
_ADAPTER = when_set("choosing among several adapters")
_FREEZING = when_set("choosing what trains by MindFormers' names (`modules_to_save` takes PEFT's)")

PENDING: dict[str, Pending] = {
    "adapter_id": _ADAPTER,
    "adapter_path": _ADAPTER,
    "pet_config.adapter_path": _ADAPTER,
    "pet_config.freeze_include": _FREEZING,
    "pet_config.freeze_exclude": _FREEZING,
    "pet_config.lora_a_init": unless("normal", feature="another start for LoRA's first matrix"),
    "pet_config.lora_b_init": unless("zero", "zeros", feature="a start other than zero for LoRA's second matrix"),
    "layer_scale": when_set("a learning rate for each layer"),
    "lr_scale": when_set("scaling the learning rate by the batch"),
    **{f"{name}.warmup_epochs": when_set("a warm-up that is counted in epochs") for name in _SCHEDULES},
    "data_skip_steps": when_set("choosing the step at which the data resumes"),
    "ignore_data_skip": when_set("resuming with the data at its start"),
    "use_skip_data_by_global_norm": _SKIPPING,
    "MFTrainOneStepCell.use_skip_data_by_global_norm": _SKIPPING,
    "monitor_config": Pending(
        lambda keys: isinstance(keys, dict) and when_set("").asks(keys.get("check_for_global_norm")),
        "stopping a run by check_for_global_norm",
    ),
    "use_checkpoint_health_monitor": when_set("rating checkpoints by their embedding's gradient"),
    "enable_expert_relocation": when_set("moving experts between ranks"),
    "parallel.auto_pipeline": when_set("choosing the number of stages as the run starts"),
    "AdamW.amsgrad": when_set("AMSGrad"),
    "AdamW.maximize": when_set("maximising the loss"),
    "Muon.qk_clip_threshold": when_set("clipping attention's logits by rescaling q and k"),
    **dict.fromkeys(("Muon.swap", "Muon.offload"), when_set("offloading Muon's state")),
    "CheckpointMonitor.directory": when_set("saving checkpoints outside output_dir"),
    "CheckpointMonitor.keep_checkpoint_per_n_minutes": when_set("keeping checkpoints by their age"),
    "CheckpointMonitor.enc_key": when_set("encrypting checkpoints"),
    "CheckpointMonitor.save_optimizer": unless(True, feature="a checkpoint without the optimiser's state"),
    "ObsMonitor.src_dir": when_set("uploading another folder than output_dir"),
}
