"""Runs `mindtrain verify` on Mllama's tiny twin, on layouts that the tests leave out.

    python benchmarks/verify_mllama.py [NAME ...]

A NAME such as `frozen` keeps only the cases that contain it. The gates that start at 0 would hide the tower's
gradients in the first step; they are open in the second.
"""

import sys

import verify_layouts

_TEXT, _VISION = (f"model.model_config.{part}_model.model_config" for part in ("text", "vision"))
verify_layouts.FEATURES |= {
    "frozen_tower": {"model.model_config.freeze_vision": True},
    "frozen_text": {"model.model_config.stage": 1},
    "deep_tower": {f"{_VISION}.num_hidden_layers": 2, f"{_VISION}.num_global_layers": 2},
    "one_kv_head": {f"{_TEXT}.n_kv_heads": 1},
    "cross_dropout": {f"{_TEXT}.attention_dropout": 0.2},
}
CASES = [
    "pp eval",
    "cp one_kv_head cross_dropout",
    "shard recompute frozen_tower frozen_text",
    "mp recompute deep_tower one_graph",
]


def main(wanted: list[str]) -> int:
    failures = 0
    one_plain_layer = {f"{_VISION}.num_hidden_layers": 1, f"{_VISION}.intermediate_layers_indices": [0, 1]}
    verify_layouts.PLAIN |= one_plain_layer | {"recompute_config.recompute": False}
    for case in (case for case in CASES if all(name in case for name in wanted)):
        report = verify_layouts.verify("mllama/tiny", case.split())
        failures += not report["ok"]
        print(f"{case:<50}", f"{report['max_relative_error']:.1e}" if report["ok"] else report["errors"], flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
