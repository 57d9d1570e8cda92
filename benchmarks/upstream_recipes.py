"""Runs `mindtrain check` on a folder of MindFormers' recipes, with only their paths supplied.

    python benchmarks/upstream_recipes.py FOLDER [--own-layout] [--only PATTERN] [--verbose] [--json FILE]

FOLDER holds FAMILY/name.yaml. Each path in a recipe is pointed at a stand-in, and no other key is changed, except that
--own-layout turns `replan_to_fit` off. The check is the whole one, with the data, the tokenizer, the weights' shapes
and the memory estimate. A stand-in's weights have the names and shapes that our own model asks for, so this says
nothing about importing the published files.
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("GLOG_v", "3")

import numpy as np  # noqa: E402
import stand_in_files as files  # noqa: E402

from mindtrain import cli  # noqa: E402
from mindtrain.checkpoint.sources import specs_of  # noqa: E402
from mindtrain.config.files import read_recipe  # noqa: E402
from mindtrain.config.recipe import load_recipe  # noqa: E402
from mindtrain.errors import InputError  # noqa: E402
from mindtrain.kernels.choice import DEFAULT_CHIP  # noqa: E402
from mindtrain.planning.fit import meta_job  # noqa: E402
from mindtrain.tasks.building import unsplit_meta_model  # noqa: E402

_USUAL_MODEL = {
    "qwen2": "Qwen2.5-7B", "qwen2_5": "Qwen2.5-7B", "qwen3": "Qwen3-8B", "qwen3_moe": "Qwen3-30B-A3B",
    "glm4": "GLM-4-9B-0414", "deepseek3": "DeepSeek-V3",
}  # fmt: skip
"""By family, the model for a recipe that takes its sizes from a folder and does not say which."""


def at(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values


def supplied_paths(recipe: Path, scratch: Path) -> dict[str, str]:
    """Write the stand-ins for a recipe, and return the overrides that name them."""
    values, paths = read_recipe(recipe), {"output_dir": str(scratch / "output")}
    mode = values.get("run_mode", "train")
    if folder := values.get("pretrained_model_dir"):
        model = Path(folder).name if Path(folder).name in files.PUBLISHED else _USUAL_MODEL[recipe.parent.name]
        paths["pretrained_model_dir"] = files.model_folder(scratch / "model", model)
    for key in ("processor.tokenizer", "train_dataset.tokenizer"):
        if kind := at(values, f"{key}.type"):
            paths |= {f"{key}.{name}": path for name, path in files.tokenizer_files(scratch, kind).items()}
    if at(values, key := "context.ascend_config.parallel_speed_up_json_path"):
        (scratch / "speed_up.json").write_text("{}")
        paths[key] = str(scratch / "speed_up.json")
    if mode == "predict":
        (scratch / "prompts.txt").write_text("The river runs past\n")
        paths["predict_data"] = str(scratch / "prompts.txt")
    used = {"train_dataset": mode in ("train", "finetune"), "eval_dataset": mode == "eval" or values.get("do_eval")}
    for key in filter(used.get, used):
        paths[f"{key}.data_loader.dataset_dir"] = data_for(values, key, scratch)
    if mode != "train" or values.get("load_checkpoint") or at(values, "model.model_config.checkpoint_name_or_path"):
        paths["load_checkpoint"] = str(weights := scratch / "model.safetensors")
        files.sparse_weights(weights, tensors_of(recipe, paths))
    return paths


def data_for(values: dict[str, Any], key: str, scratch: Path) -> str:
    loader, metric = at(values, f"{key}.data_loader.type"), at(values, "metric.type") if key == "eval_dataset" else None
    if loader == "BlendedMegatronDatasetDataLoader":
        return files.megatron_files(scratch / key)
    if loader == "BaseMultiModalDataLoader":
        return files.pictured_conversations(scratch)
    if loader != "MindDataset":
        return files.instructions(scratch / f"{key}.json")
    if metric not in ("PromptAccMetric", "EmF1Metric", "ADGENMetric"):
        return files.mindrecords(scratch / key, files.token_row(at(values, f"{key}.input_columns") or ["input_ids"]))
    # These metrics' rows are padded to the model's length, and hold the answer apart or one text for each label.
    settings = at(values, "model.model_config")
    padded = np.full(settings["seq_length"], settings.get("pad_token_id") or 0)
    padded[:8] = np.arange(20, 28)
    row = {"input_ids": padded, "labels": np.where(padded == padded[-1], padded, padded + 10)}
    if metric == "PromptAccMetric":
        texts = np.tile(padded, settings["num_labels"])
        row = {"input_ids": texts, "attention_mask": texts != padded[-1], "labels": np.zeros(1)}
    return files.mindrecords(scratch / key, row, rows=32)


def tensors_of(recipe: Path, paths: dict[str, str]) -> dict[str, tuple[int, ...]]:
    """Return the names and shapes in a Hugging Face folder of the recipe's model; or none, if it cannot be built."""
    try:
        job = meta_job(load_recipe(recipe, paths), None, DEFAULT_CHIP)
    except InputError:
        return {}
    if job.choice is None:
        return {}
    model = job.meta_model or unsplit_meta_model(job.choice.model_class, job.choice.config, job.recipe.task)
    shapes = {}
    for name, spec in ((name, spec) for name, spec in specs_of(model).items() if not spec.is_added):
        stored = model.weight_table.stored_as(name)
        shapes |= dict.fromkeys(stored.names, stored.unstack(spec.shape)[1])
    return shapes


def check(recipe: Path, keeps_layout: bool) -> dict[str, Any]:
    """Return the report of `mindtrain check --json`, with `passes` added."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            flags = [f"--{key}={path}" for key, path in supplied_paths(recipe, Path(scratch)).items()]
        except InputError as error:
            return {"passes": False, "errors": error.problems, "needed_to_run": [], "notes": []}
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exit_code = cli.main(
                ["check", "--json", "--config", str(recipe), *flags, *["--replan_to_fit=False"] * keeps_layout]
            )
    report = json.loads(printed.getvalue().replace(scratch, "STAND_IN"))
    return report | {"passes": exit_code == 0 and not report["needed_to_run"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--own-layout", action="store_true", help="keep a layout even if it would not run")
    parser.add_argument("--only", default="", help="a regular expression that FAMILY/name must hold")
    parser.add_argument("--verbose", action="store_true", help="show each recipe's notes too")
    parser.add_argument("--json", type=Path, help="a file to write every report to")
    options = parser.parse_args()
    names = {f"{path.parent.name}/{path.stem}": path for path in sorted(options.folder.glob("*/*.yaml"))}
    reports = {}
    for name in (name for name in names if re.search(options.only, name)):
        started = time.perf_counter()
        reports[name] = report = check(names[name], options.own_layout)
        peak = max((stage["total_mib"] for stage in report.get("estimated_memory", ())), default=0)
        report["is_replanned"] = any(note.startswith("replan_to_fit") for note in report["notes"])
        memory = "on another layout, " * report["is_replanned"]
        memory += f"{peak:,} of {report['memory_cap_mib']:,.0f} MiB, " if peak else ""
        print(f"{'pass' if report['passes'] else 'FAIL'}  {name} ({memory}{time.perf_counter() - started:.1f} s)")
        lines = [*report["errors"], *report["needed_to_run"]]
        for line in lines + [f"note: {note}" for note in report["notes"] if options.verbose]:
            print(f"      {line}")
        sys.stdout.flush()
    if options.json:
        options.json.write_text(json.dumps(reports, indent=2))
    passing = [report for report in reports.values() if report["passes"]]
    replanned = sum(report["is_replanned"] for report in passing)
    print(f"{len(passing)} of {len(reports)} recipes pass, {replanned} of them on another layout.")
    return 0 if reports else 1


if __name__ == "__main__":
    sys.exit(main())
