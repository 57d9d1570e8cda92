"""Runs DPO on virtual cards, on each layout, and checks that its first loss is ln 2.

    python benchmarks/preference_layouts.py [--verify] [--folder DIR] [CASE ...]

The jobs run in their own 16-bit dtypes, so the first loss shows whether the reference's pass and the training step
round alike. With --verify they go through `mindtrain verify` instead. A case is a family, a task if it is not DPO,
and features of layouts.py or of this file, as in "qwen3 dp mp pp lora".
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from layouts import chip_of, settings_of
from sweep import Failure, on_cards, python

from mindtrain.config.files import SHIPPED

CASES = (
    "qwen3 dp mp pp",
    "qwen3 dp mp pp lora",
    "qwen3",
    "qwen3 sp cp unpacked",
    "qwen3 shard accumulate full_batch recompute",
    "qwen3 dp mode0 accumulate lora",
    "qwen3 mp mode2 interleave",
    "qwen3 pp chunks tied uneven_chunks other_reference",
    "qwen3_moe pp zero_bubble deep",
    "qwen3_moe ep",
    "llama mp 910a",
    "bloom sp",
    "pangu_alpha pp",
)
VERIFIED = ("qwen3 dp mp pp", "qwen3 dp mp pp lora", "qwen3 sp orpo", "qwen3 cp simpo unpacked", "qwen3_moe sp reward")
TOLERANCE, TOLERANCE_OF_CPU = 1e-5, 0.02
_TASKS = ("orpo", "simpo", "reward")
_OWN_FEATURES = (*_TASKS, "lora", "unpacked", "other_reference")
_LORA = {"pet_type": "lora", "lora_rank": 4, "lora_dropout": 0.1, "target_modules": "all-linear"}


def settings(case: str) -> tuple[str, dict[str, Any]]:
    """Return the case without this file's features, and all of its settings."""
    words = case.split()
    layout, length = " ".join(word for word in words if word not in _OWN_FEATURES), 80 if "unpacked" in words else 256
    handlers = [{"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}]
    handlers += [{"type": "PackingHandler"}] * ("unpacked" not in words)
    own: dict[str, Any] = {"task.type": next((word for word in words if word in _TASKS), "dpo"), "do_eval": True}
    for part, rows in (("train", 16), ("eval", 5)):
        file = SHIPPED / "data" / "preferences" / f"{part}.jsonl"
        loader = {"type": "HFDataLoader", "path": "json", "data_files": str(file), "num_samples": rows}
        own[f"{part}_dataset"] = json.dumps({"data_loader": loader | {"handler": handlers}})
    own |= {"model.model_config.seq_length": length, "runner_config.epochs": 1, "parallel.dataset_strategy": "null"}
    own |= {"pet_config": json.dumps(_LORA)} if "lora" in words else {}
    own |= {"model.arch.type": "BloomForCausalLM"} if "bloom" in words else {}
    return layout, settings_of(layout) | own


def _metrics(folder: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]


def run(case: str, folder: Path) -> tuple[bool, str]:
    layout, keys = settings(case)
    expected, tolerance = math.log(2), TOLERANCE
    if "other_reference" in case:
        on_cpu = ["-m", "mindtrain", "run", "--device_target=CPU"]
        python(on_cpu, layout, keys | {"seed": 1, "do_eval": False, "task.type": "orpo"}, folder / "reference")
        keys["task.reference_model"] = folder / "reference"
        python(on_cpu, layout, keys | {"do_eval": False}, folder / "cpu")
        expected, tolerance = _metrics(folder / "cpu")[0]["dpo_loss"], TOLERANCE_OF_CPU
    first, last = _metrics(on_cards(layout, keys, folder / "cards"))
    difference = abs(first["dpo_loss"] - expected) / expected
    outcome = f"first loss {first['dpo_loss']:.7f}, off by {difference:.0e}; evaluation {last['eval_dpo_loss']:.4f}"
    return difference <= tolerance, outcome


def verify(case: str, folder: Path) -> tuple[bool, str]:
    command = ["-m", "mindtrain", "verify", "--json", f"--chip={chip_of(case)}"]
    report = json.loads(python(command, *settings(case), folder / "verify"))
    return report["ok"], f"{report['max_relative_error']:.1e} ({report['worst']})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--verify", action="store_true")
    parser.add_argument("--folder", type=Path, help="keep the runs here (default: a temporary folder)")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as temporary:
        for case in options.cases or (VERIFIED if options.verify else CASES):
            folder = (options.folder or Path(temporary)).resolve() / case.replace(" ", "_")
            try:
                passed, outcome = (verify if options.verify else run)(case, folder)
            except Failure as failure:
                passed, outcome = False, str(failure)
            failures += not passed
            print(f"{'ok    ' if passed else 'FAILED'} {case:<52} {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
