"""The messages that docs/errors.md quotes are still what mindtrain and MindSpore say."""

import ast
import importlib.util
import json
import mmap
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest
from pages import ROOT

from mindtrain.cli import main

CHECK_DATA = "check --config quickstart --train_dataset_dir"
# For each quoted message that is cheap to provoke, a command that prints it.
PROVOKED_BY = {
    "MindSpore finds no Ascend NPU.": "run --config llama/tiny --use_parallel False",
    "is not a folder, and the hub did not supply it": "check --config llama/finetune_smollm2_135m",
    "unknown key. Did you mean '…'?": "check --config quickstart --runner_config.epocs 1",
    "There is no recipe file '…', and no shipped recipe '…'.": "check --config absent.yaml",
    "makes … device(s), but the job has ….": "check --config llama/tiny --devices 4",
    "… does not divide num_attention_heads ….": "check --config llama/tiny --parallel_config.model_parallel 8",
    "first-generation 910 cards have no bfloat16.": "check --config llama/tiny --chip Ascend910A",
    "… is more than the model's … positions.": (
        "check --config quickstart --model.model_config.max_position_embeddings 8"
    ),
    "The job does not fit: stage … needs an estimated … MiB a device": (
        "check --config qwen3/finetune_8b --use_parallel False"
    ),
    "the job does not fit this machine.": "check --config qwen3/finetune_32b --device_target CPU --batch_size 64",
    "the job is too large for virtual cards": "verify --config qwen3/finetune_32b --pretrained_model_dir ''",
    "there is no file '…'.": f"{CHECK_DATA} absent.jsonl",
    "it is not UTF-8 or UTF-16 text.": f"{CHECK_DATA} gbk.csv",
    "it needs 'instruction' and 'output', or 'messages', but has": f"{CHECK_DATA} odd.jsonl",
    "its text holds …, which is a special token.": f"{CHECK_DATA} marked.jsonl",
    "… of its … records would be dropped": f"{CHECK_DATA} long.jsonl",
    "its … row(s) do not fill one global batch of ….": f"{CHECK_DATA} short.jsonl",
    "is a PyTorch pickle, which is never opened here.": "check --config quickstart --load_checkpoint pickled",
    "is not a complete checkpoint, nor a folder that holds one.": "export . exported",
}
RECORDS = {
    "odd": {"ask": "a", "reply": "b"},
    "marked": {"prompt": "a <|end|>", "completion": "b"},
    "long": {"prompt": "a " * 400, "completion": "b"},
    "short": {"prompt": "a", "completion": "b"},
}


def quoted(heading):
    page = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.+?)` \|", section, re.MULTILINE)


def fixed_parts(message):
    return [part for part in message.split("…") if part.strip(" .")]


def pattern(message):
    return ".*".join(map(re.escape, fixed_parts(message)))


@pytest.mark.parametrize("message", PROVOKED_BY)
def test_a_command_prints_the_quoted_message(message, capfd, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=OSError))
    monkeypatch.setattr("mindtrain.parallel.device.has_ascend", lambda: False)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    for name, record in RECORDS.items():
        Path(f"{name}.jsonl").write_text(json.dumps(record))
    Path("gbk.csv").write_text("instruction,output\n你好吗,我很好\n", encoding="gbk")
    Path("pickled").mkdir()
    Path("pickled/pytorch_model.bin").write_text("never opened")

    assert message in quoted("From mindtrain")
    assert main(shlex.split(PROVOKED_BY[message])) != 0
    assert re.search(f"^error: .*{pattern(message)}", capfd.readouterr().err, re.MULTILINE)


def test_the_other_messages_are_in_the_source():
    """These need a broken machine, a cluster or a long run. Some are built from parts, so a file is searched."""
    files = []
    for path in (ROOT / "mindtrain").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        files.append("\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant)))

    def is_written(message):
        parts = [part.strip() for whole in fixed_parts(message) for part in re.split("(?<=but) ", whole)]
        return any(all(part in text for part in parts) for text in files)

    others = [message for message in quoted("From mindtrain") if message not in PROVOKED_BY]
    assert others and [message for message in others if not is_written(message)] == []


def test_mindspores_messages_are_in_its_libraries():
    libraries = Path(importlib.util.find_spec("mindspore").origin).with_name("lib")
    wanted = {part.encode() for message in quoted("From MindSpore") for part in fixed_parts(message)}
    assert wanted
    for path in sorted(libraries.rglob("libmindspore_*.so*"), key=lambda path: path.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            wanted = {part for part in wanted if content.find(part) < 0}
    assert wanted == set()
