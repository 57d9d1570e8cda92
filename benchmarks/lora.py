"""LoRA's figures.

python benchmarks/lora.py cost       its matmul work and planned peak, against full fine-tuning's
python benchmarks/lora.py recipes    the shipped recipes' planned peaks, against their estimates and their cards
python benchmarks/lora.py smollm2    SmolLM2-135M's held-out loss, before and after
python benchmarks/lora.py killed     a job on virtual cards is killed, and resumes on its own layout and on another
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("GLOG_v", "3")

import numpy as np  # noqa: E402
from kill_and_resume import kill, logged, processes_of, wait_until  # noqa: E402
from layouts import as_flags, ranks_of, settings_of  # noqa: E402

from mindtrain.checkpoint.loading import Checkpoint  # noqa: E402
from mindtrain.config.recipe import load_recipe  # noqa: E402
from mindtrain.kernels.choice import DEFAULT_CHIP  # noqa: E402
from mindtrain.parallel.cards import CardMemory  # noqa: E402
from mindtrain.parallel.slices import whole  # noqa: E402
from mindtrain.planning.memory import estimate_memory  # noqa: E402
from mindtrain.rehearsal.rehearse import rehearse  # noqa: E402
from mindtrain.training.job import Job, prepare_job  # noqa: E402

TARGETS = {"matmul_tflop": 0.72, "peak_memory_mib": 0.35}
CHIPS = {"qwen3/lora_8b": "Ascend910B4", "qwen3_moe/lora_30b_a3b": DEFAULT_CHIP}
MOST_ERROR = 0.1


def sized(recipe: str, folder: Path, chip: str, overrides: dict) -> Job:
    keys = {"pretrained_model_dir": "", "output_dir": str(folder)} | overrides
    job = prepare_job(load_recipe(recipe, keys), None, chip, reads_inputs=False)
    job.problems.raise_any()
    return job


def cost(folder: Path) -> bool:
    """Four layers of Qwen3-8B on one card, with one row of 4,096 tokens and nothing recomputed."""
    keys = {"model.model_config.num_hidden_layers": 4, "use_parallel": False, "runner_config.batch_size": 1}
    full, lora = (
        rehearse(sized("qwen3/finetune_8b", folder, DEFAULT_CHIP, keys | own), DEFAULT_CHIP, [0])[0]
        for own in ({"recompute_config": {}}, {"recompute_config": {}, "pet_config.pet_type": "lora"})
    )
    for name, target in TARGETS.items():
        print(f"{name}: {lora[name]:,} of {full[name]:,}, which is {lora[name] / full[name]:.3f}; at most {target}")
    return all(lora[name] <= target * full[name] for name, target in TARGETS.items())


def recipes(folder: Path, *names: str) -> bool:
    passed = True
    for name in names or CHIPS:
        job = sized(name, folder, chip := CHIPS[name], {})
        cap, stages = CardMemory.of(job.recipe, chip, job.layout).cap_mib, list(range(job.layout.pp))
        for rank, estimate in zip(rehearse(job, chip, stages), estimate_memory(job)):
            error = estimate.total_mib / (peak := rank["peak_memory_mib"]) - 1
            print(
                f"{name}, stage {estimate.stage}: {peak:,} of {cap:,.0f} MiB planned; estimate {error:+.1%}", flush=True
            )
            passed &= peak <= cap and abs(error) <= MOST_ERROR
    return passed


def mindtrain(*words: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "mindtrain", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"USE_TORCH": "0"})


def to_the_end(*words: object) -> None:
    if mindtrain(*words).wait():
        raise RuntimeError(f"mindtrain {' '.join(map(str, words))} failed.")


def smollm2(folder: Path) -> bool:
    recipe = ["run", "--config=llama/lora_smollm2_135m"]
    to_the_end(*recipe, "--run_mode=eval", f"--output_dir={folder / 'before'}")
    to_the_end(*recipe, f"--output_dir={folder / 'after'}")
    before = json.loads((folder / "before" / "eval.json").read_text())["eval_loss"]
    last = json.loads(logged(folder / "after")[-1])
    size = sum(file.stat().st_size for file in folder.glob("after/checkpoint/*/*.safetensors")) / 2**20
    print(
        f"Held-out loss: {before:.3f} before, {last['eval_loss']:.3f} after {last['step']} steps; {size:.1f} MiB saved"
    )
    return last["eval_loss"] < before


def killed(folder: Path) -> bool:
    def launch(case: str, name: str) -> list[str]:
        keys = {"train_dataset.data_loader.num_samples": 48, "callbacks.1.save_checkpoint_steps": 2}
        keys |= {"resume_training": True, "output_dir": folder / name}
        cards = ["launch", "--virtual", f"--workers={ranks_of(case)}"]
        return [*cards, "--config=qwen3_moe/tiny", *as_flags(settings_of(case) | keys)]

    def ending(name: str) -> tuple[np.ndarray, list[float]]:
        checkpoint = Checkpoint(max((folder / name / "checkpoint").glob("*-????????")))
        tensors = [checkpoint.read(each, whole(shape)).ravel() for each, shape in sorted(checkpoint.shapes.items())]
        return np.concatenate(tensors), [json.loads(line)["loss"] for line in logged(folder / name)]

    case, other_case = "qwen3_moe ep lora", "qwen3_moe pp lora"
    to_the_end(*launch(case, "unbroken"))
    job = mindtrain(*launch(case, "broken"))
    wait_until(lambda: len(logged(folder / "broken")) >= 3, job, 0.01)
    kill(processes_of(job))
    print(f"Killed after step {(reached := len(logged(folder / 'broken')))} of {len(logged(folder / 'unbroken'))}.")
    shutil.copytree(folder / "broken", folder / "moved")
    to_the_end(*launch(case, "broken"))
    to_the_end(*launch(other_case, "moved"))
    (expected, losses), (resumed, resumed_losses), (_, moved_losses) = map(ending, ("unbroken", "broken", "moved"))
    is_exact = np.array_equal(resumed, expected) and resumed_losses == losses
    difference = np.abs(np.divide(moved_losses, losses) - 1).max()
    print(f"On its own layout it ends with {'the same' if is_exact else 'other'} bits.")
    print(f"As a pipeline, its losses differ by at most {difference:.1e}.")
    return reached < len(losses) and is_exact and difference < 1e-2


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, recipes, smollm2, killed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help="for recipes: which of them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not parts[options.part](Path(scratch), *options.names))
