"""Goes from instruction tuning to DPO to a Hugging Face folder, on the CPU, and compares the held-out pairs.

    python scripts/tune_and_align.py OUTPUT            # SmolLM2-135M-Instruct, which is a download of 270 MB
    python scripts/tune_and_align.py OUTPUT --tiny     # a tiny model from random weights, in a minute

Each step is a `mindtrain` command, and is printed as one.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

REAL, TINY = ("llama/finetune_smollm2_135m", "llama/dpo_smollm2_135m"), ("qwen3/tiny", "qwen3/dpo_tiny")
COMPARED = {
    "eval_likelihood_accuracy": "Pairs whose chosen answer is likelier",
    "eval_accuracy": "Pairs whose chosen answer has the higher reward",
    "eval_margin": "Mean margin",
    "eval_sft_loss": "Loss on the chosen answers",
}


def mindtrain(*words: object) -> None:
    """Each command has a process of its own, because MindSpore keeps a compiled model's memory until that ends."""
    command = list(map(str, words))
    print("$ mindtrain", shlex.join(command), flush=True)
    if code := subprocess.call([sys.executable, "-m", "mindtrain", *command]):
        sys.exit(code)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(words)
    tuning, alignment = TINY if options.tiny else REAL
    tuned, before, aligned, exported = (options.output / name for name in ("tuned", "before", "aligned", "exported"))

    run = ("run", "--device_target", "CPU", "--config")
    mindtrain(*run, tuning, "--output_dir", tuned)
    from_tuned = (*run, alignment, "--load_checkpoint", tuned, "--do_eval", True)
    mindtrain(*from_tuned, "--output_dir", before, "--run_mode", "eval", "--task.reference_model", tuned)
    mindtrain(*from_tuned, "--output_dir", aligned)
    mindtrain("export", aligned, exported)

    first = json.loads((before / "eval.json").read_text())
    last = json.loads((aligned / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"On {last['eval_targets']} held-out pairs, before and after DPO:")
    for name, title in COMPARED.items():
        print(f"  {title}: {first[name]:.3f} -> {last[name]:.3f}")


if __name__ == "__main__":
    main()
