"""The commands of docs/tutorial.md, run in a shell in their order."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import metrics, torch_model
from pages import ROOT, blocks

from mindtrain.data.tokenizers.classes import ByteTokenizer

pytestmark = pytest.mark.slow

# Each text of the page, and what runs in its place.
STAND_INS = {
    # Tiny local models, which are too small to learn the answers in the steps that they are given.
    "HuggingFaceTB/SmolLM2-135M-Instruct": "models/small",
    "Qwen/Qwen3-8B": "models/Qwen3-8B",
    "--lora\n": "--lora --max_steps 10\n",
    "chat output": "chat output --max_new_tokens 8",
    # Two virtual cards, for eight real ones.
    "--devices 8": "--devices 2 --max_steps 2",
    "--workers 8": "--workers 2 --virtual",
    # The image's copy of the script, and one CPU worker on a node whose bucket is a folder.
    "/home/ma-user/venv/bin/modelarts.sh": f"{ROOT}/scripts/modelarts.sh --device_target CPU",
    "obs://bucket": "bucket",
    "/cache/library": "cache/library",
}
# The reader does this by hand. The laptop's files are moved, so that the job has to find them under `data_url`.
UPLOAD = "mkdir -p bucket/data job/code && mv my.jsonl models/Qwen3-8B bucket/data && cp cluster/recipe.yaml job/code"


def shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "MA_JOB_DIR": "job", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True, env=variables)
    assert result.returncode == 0, f"{script}\n{result.stdout[-2000:]}\n{result.stderr[-3000:]}"
    return result.stdout


def test_the_tutorial_runs_from_a_laptop_to_a_cluster():
    for family, folder in (("llama", "models/small"), ("qwen3", "models/Qwen3-8B")):
        torch_model(family, folder, num_hidden_layers=1, rope_scaling=None)
        ByteTokenizer().load().save_pretrained(folder)
    page = ROOT / "docs/tutorial.md"
    install, *scripts = [block.content for block in blocks(page) if block.info == "bash"]
    assert "pip install ." in install, "Only the installation is left out, which test_install.py covers."
    for text, stand_in in STAND_INS.items():
        assert any(text in script for script in scripts), text
        scripts = [script.replace(text, stand_in) for script in scripts]

    printed = "".join(map(shell, [*scripts[:-1], UPLOAD, scripts[-1]]))

    for promised in ("No errors.", "It fits", "It agrees with one device"):
        assert f"`{promised}`" in page.read_text(encoding="utf-8") and promised in printed
    records = [json.loads(line) for line in Path("bucket/data/my.jsonl").read_text().splitlines()]
    assert len(records) == 24 and any(f"[[{record['completion']}" in printed for record in records)
    assert [step["step"] for step in metrics("output")] == list(range(1, 11))
    assert "<svg" in Path("output/report.html").read_text(encoding="utf-8")
    base, tuned = map(transformers.AutoModelForCausalLM.from_pretrained, ["models/small", "library_model"])
    assert not torch.equal(base.model.layers[0].mlp.up_proj.weight, tuned.model.layers[0].mlp.up_proj.weight)
    # The cards and the CPU node train the same job, one in 16 bits and one in 32.
    on_cards, on_the_node = metrics("cluster"), metrics("bucket/runs/library")
    assert [step["virtual"] for step in on_cards] == [True, True]
    assert [step["loss"] for step in on_cards] == pytest.approx([step["loss"] for step in on_the_node], rel=1e-2)
