"""The steps of docs/vision.md that need no card, run as they are written."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest
from helpers import ROOT, metrics
from vision_helpers import picture

from mindtrain.cli import main

pytestmark = pytest.mark.slow


def test_from_a_folder_of_pictures_to_an_export_that_answers(capsys):
    for seed, name in enumerate(["tabby cat/1.jpg", "tabby cat/2.png", "dog/1.jpg", "dog/2.webp"]):
        Path("pictures", name).parent.mkdir(parents=True, exist_ok=True)
        picture(Path("pictures", name), 20 + seed, 30, seed)
    blocks = re.findall(r"^   ```(python|bash)\n(.*?)```", (ROOT / "docs" / "vision.md").read_text(), re.S | re.M)
    assert [language for language, _ in blocks] == ["python", "bash", "python"]
    for language, block in blocks:
        if language == "python":
            exec(textwrap.dedent(block), {})
        else:
            assert [main(shlex.split(line)[1:]) for line in block.strip().splitlines()] == [0, 0, 0]
    printed = capsys.readouterr().out
    assert "[[\\n\\ndog<|eot_id|>]]" in printed and len(metrics("output/mllama_tiny")) == 1
    assert "<|image|>What is this?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n" in printed
