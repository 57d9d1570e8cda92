"""The presets in configs/pangu_alpha, for scripts written against PanGu-alpha's own arguments."""

from typing import Any

from mindtrain.config.files import shipped_recipes
from mindtrain.config.recipe import load_recipe
from mindtrain.errors import InputError

_STEMS = {"train": "base/pangu_alpha", "predict": "pangu_alpha/predict"}
"""Scripts expect the original training layouts, which the pretrain recipes replace with quicker ones."""
_MP_WITHOUT_SHARDING = {"200b": 16}


def set_parse(args: Any) -> Any:
    """Set the values of the preset `args.mode` on `args`, and return it. An unknown mode changes nothing.

    `per_batch_size` is filled in only where it is 0.
    """
    size = str(args.mode).lower()
    if f"pangu_alpha/pretrain_{size}" not in shipped_recipes():
        return args
    if args.run_type not in _STEMS:
        raise InputError(f"run_type: should be train or predict, not '{args.run_type}'.")
    recipe = load_recipe(shipped_recipes()[f"{_STEMS[args.run_type]}_{size}"])
    degrees = recipe.parallel_config
    values = {name: recipe.model.settings[name] for name in ("embedding_size", "num_layers", "num_heads")} | {
        "op_level_model_parallel_num": degrees.model_parallel,
        "stage_num": degrees.pipeline_stage,
        "micro_size": degrees.micro_batch_num,
        "word_emb_dp": int(degrees.vocab_emb_dp),
        "per_batch_size": args.per_batch_size or recipe.runner_config.batch_size,
    }
    if size in _MP_WITHOUT_SHARDING:
        # The largest preset leaves the choice of sharding to its caller, and splits further without it.
        values["op_level_model_parallel_num"] = (
            degrees.model_parallel if args.optimizer_shard else _MP_WITHOUT_SHARDING[size]
        )
    elif recipe.trains:
        values |= {
            "optimizer_shard": int(recipe.parallel.enable_parallel_optimizer),
            "full_batch": int(recipe.parallel.full_batch),
        }
    if recipe.trains and recipe.lr_schedule:
        values |= {
            "start_lr": recipe.lr_schedule.options["learning_rate"],
            "end_lr": recipe.lr_schedule.options["lr_end"],
        }
    for name, value in values.items():
        setattr(args, name, value)
    return args
