"""Trains, evaluates and predicts with every family on each layout, on virtual cards, and compares with the CPU.

    python benchmarks/sweep.py [--verify] [--folder DIR] [--jobs N] [WORD ...]

The jobs run in their own 16-bit dtypes, through `mindtrain launch --virtual`. With --verify they go through
`mindtrain verify` instead, which is float32 and much sharper. Each WORD, such as `qwen3_moe` or `pp`, keeps only
the cases that have it. layouts.py lists the cases.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from layouts import CASES, FAMILIES, RESUMED, ROWS, VARIANTS, as_flags, chip_of, ranks_of, settings_of

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.config.files import SHIPPED
from mindtrain.parallel.slices import whole

LIMITS = {"loss": 0.01, "eval_loss": 0.02, "grad_norm": 0.03, "gradient": 0.15, "prediction": 0.03, "verify": 1e-4}
"""Relative differences. A router's gradient is the least exact, because rounding sends a few tokens elsewhere."""
LIMITS |= {"grad_norm_after_eval": 0.05, "resumed_loss": 1e-4, "resumed_moments": 1e-2}
_RANK = str(Path(__file__).resolve().with_name("sweep_rank.py"))
_PROMPTS = 2
_TRAINING = {
    "train_dataset.data_loader.num_samples": 2 * ROWS,
    "eval_dataset.data_loader.num_samples": ROWS + 1,
    "do_eval": True,
    "callbacks.1.save_checkpoint_steps": 1,
    "tensorboard": False,
}
_PANGU_EVALUATION = {
    "eval_dataset.data_loader.type": "TextCorpusDataLoader",
    "eval_dataset.data_loader.dataset_dir": SHIPPED / "data" / "corpus.txt",
}
_TEXTS = {"predict_data": '["The sum of 1 and 2 is", "The word river has 5 letters."]'}
_ASKING = dict.fromkeys(
    ("llama", "qwen3", "qwen3_moe", *VARIANTS), _TEXTS | {"processor.tokenizer.type": "ByteTokenizer"}
) | {
    "bloom": _TEXTS,
    "pangu_alpha": _TEXTS,
    "mllama": {"predict_data": "pictures.json"},
}


class Failure(Exception):
    pass


def python(words: list[str], case: str, settings: dict[str, Any], folder: Path) -> str:
    """Run a command in `folder`, which is its output_dir too, and return what it printed on stdout."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if settings.get("predict_data") == "pictures.json":
        pictures = shutil.copytree(SHIPPED / "mllama" / "pictures", folder, dirs_exist_ok=True)
        (pictures / "pictures.json").write_text(json.dumps(json.loads((pictures / "eval.json").read_text())[:_PROMPTS]))
    recipe = ["--config", f"{case.split()[0]}/tiny", *as_flags(settings | {"output_dir": folder})]
    # Each rank would otherwise spend seconds importing PyTorch along with transformers.
    environment = os.environ | {"USE_TORCH": "0", "GLOG_v": "3"}
    command = [sys.executable, *words, *recipe]
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    (folder / "log.txt").write_text(finished.stdout + finished.stderr)
    if finished.returncode:
        raise Failure(f"{finished.stderr.strip()[:400] or finished.stdout[-400:]} See {folder / 'log.txt'}")
    return finished.stdout


def on_cards(case: str, settings: dict[str, Any], folder: Path) -> Path:
    ranks, chip = ranks_of(case), f"--chip={chip_of(case)}"
    alone = ["mindtrain.rehearsal.card", chip, sys.executable]
    start = alone if ranks == 1 else ["mindtrain", "launch", "--virtual", chip, f"--workers={ranks}"]
    python(["-m", *start, _RANK], case, settings, folder)
    return folder


def on_cpu(case: str, settings: dict[str, Any], root: Path) -> Path:
    """One run serves all the cases that have the same model. Layouts and dtypes make no difference to it."""
    family = case.split()[0]
    own = {key: value for key, value in settings.items() if _matters_on_a_cpu(key)}
    own = settings_of(family) | own | {"device_target": "CPU", "predict_batch_size": _PROMPTS}
    folder = root / f"cpu_{family}_{hashlib.sha256(str(sorted(own.items())).encode()).hexdigest()[:8]}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            python([_RANK], case, own, folder)
            (folder / "complete").touch()
    return folder


def _matters_on_a_cpu(key: str) -> bool:
    of_layouts = ("parallel", "recompute", "runner_", "context", "micro_batch", "predict_batch")
    return not key.startswith(of_layouts) and not key.endswith(
        ("_dtype", "offset", "interleave_num", "flash_attention")
    )


def _difference(actual: Any, expected: Any, floor: float = 0) -> float:
    error = np.linalg.norm(np.asarray(actual, float) - expected) / max(np.linalg.norm(expected), floor)
    return float(np.nan_to_num(error, nan=np.inf))


def _worst_difference(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    floor = 1e-2 * max(map(np.linalg.norm, expected.values()))  # some tensors have no true gradient
    return max(_difference(actual[name], expected[name], floor) for name in expected)


def _metrics(folder: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]


def _first_moments(folder: Path, step: int = 1) -> dict[str, np.ndarray]:
    """Adam's steps hardly depend on a gradient's size, so a loss can hide a wrong one. The first moments cannot."""
    checkpoint = Checkpoint(next((folder / "checkpoint").glob(f"*-{step:08}")))
    return {name: checkpoint.read(name, whole(shape)) for name, shape in checkpoint.shapes.items() if "adam_m/" in name}


def training_settings(case: str) -> dict[str, Any]:
    return settings_of(case) | _TRAINING | (_PANGU_EVALUATION if case.startswith("pangu") else {})


def prediction_settings(case: str, root: Path) -> dict[str, Any]:
    settings = settings_of(case)
    shards = settings["parallel_config.data_parallel"] * settings.get("parallel_config.context_parallel", 1)
    own = {"load_checkpoint": on_cpu(case, training_settings(case), root), "predict_batch_size": _PROMPTS // shards}
    return settings | own | _ASKING[case.split()[0]] | {"run_mode": "predict", "model.model_config.max_new_tokens": 3}


def train(case: str, root: Path) -> dict[str, float]:
    """Train for two steps and evaluate. Return the differences from the CPU."""
    settings = training_settings(case)
    folders = on_cards(case, settings, root / case.replace(" ", "_") / "train"), on_cpu(case, settings, root)
    ours, theirs = map(_metrics, folders)
    # An interleaved pipeline's evaluation makes gradients, none of which may reach the next step.
    after_eval = {"grad_norm_after_eval": _difference(ours[1]["grad_norm"], theirs[1]["grad_norm"])}
    return (after_eval if "eval_loss" in ours[0] else {}) | {
        "loss": max(_difference(a["loss"], b["loss"]) for a, b in zip(ours, theirs, strict=True)),
        "eval_loss": _difference(ours[-1]["eval_loss"], theirs[-1]["eval_loss"]),
        "grad_norm": _difference(ours[0]["grad_norm"], theirs[0]["grad_norm"]),
        "gradient": _worst_difference(*map(_first_moments, folders)),
    }


def resume(case: str, root: Path) -> dict[str, float]:
    """Take the second step from the checkpoint of a plain pipeline's first. Return the differences from its second."""
    settings, folder = training_settings(case) | {"do_eval": False}, root / case.replace(" ", "_")
    of_chunks = ("pipeline_interleave", "pipeline_scheduler", "pp_interleave_num", "offset", "recompute")
    plain = {key: value for key, value in settings.items() if not key.endswith(of_chunks)}
    first = on_cards(case, plain, folder / "plain")
    start = {"resume_training": True, "load_checkpoint": next((first / "checkpoint").glob("*-00000001"))}
    second = on_cards(case, settings | start, folder / "resumed")
    (ours,), (_, theirs) = _metrics(second), _metrics(first)
    return {
        "resumed_loss": _difference(ours["loss"], theirs["loss"]),
        "resumed_moments": _worst_difference(_first_moments(second, 2), _first_moments(first, 2)),
    }


def predict(case: str, root: Path) -> dict[str, float]:
    """Compare each call's logits or scores, until rounding makes a row choose another token."""
    settings = prediction_settings(case, root)
    ours, theirs = on_cards(case, settings, root / case.replace(" ", "_") / "predict"), on_cpu(case, settings, root)
    differences = []
    for row in range(_PROMPTS):
        for path in sorted((theirs / "calls").glob(f"row_{row}_*"))[:3]:
            actual, expected = np.load(ours / "calls" / path.name), np.load(path)
            if not np.array_equal(actual["tokens"], expected["tokens"]):
                break
            differences.append(_difference(actual["results"], expected["results"], floor=0.1))
    return {"prediction": max(differences)}


def verify(case: str, root: Path, predicts: bool = False) -> dict[str, float]:
    settings = prediction_settings(case, root) if predicts else training_settings(case)
    folder = root / case.replace(" ", "_") / f"verify{'_prediction' * predicts}"
    report = json.loads(
        python(["-m", "mindtrain", "verify", "--json", f"--chip={chip_of(case)}"], case, settings, folder)
    )
    return {"verify": report["max_relative_error"]}


def beyond_limits(differences: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in differences.items() if value > LIMITS[name]}


def _run_case(case: str, root: Path, verifies: bool) -> bool:
    try:
        if verifies:
            found = [verify(case, root, predicts) for predicts in {False, CASES[case]}]
            differences = max(found, key=lambda each: each["verify"])
        else:
            differences = train(case, root) | (predict(case, root) if CASES[case] else {})
            differences |= resume(case, root) if case in RESUMED else {}
        passed, outcome = not beyond_limits(differences), ", ".join(f"{k} {v:.1e}" for k, v in differences.items())
    except Failure as failure:
        passed, outcome = False, str(failure)
    print(f"{'ok    ' if passed else 'FAILED'} {case:<40} {outcome}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help=f"a family ({', '.join((*FAMILIES, *VARIANTS))}) or a feature")
    parser.add_argument("--verify", action="store_true")
    parser.add_argument("--folder", type=Path, help="keep the runs here (default: a temporary folder)")
    parser.add_argument("--jobs", type=int, default=2, help="how many cases run at once (default: %(default)s)")
    options = parser.parse_args()
    if not (cases := [case for case in CASES if set(options.words) <= set(case.split())]):
        parser.error("no case has all of these words")
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.jobs) as pool:
        root = (options.folder or Path(temporary)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        passed = list(pool.map(lambda case: _run_case(case, root, options.verify), cases))
    print(f"{sum(passed)} of {len(passed)} cases passed.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
