"""Imports point one way. The contracts are in .importlinter, and checking them only reads the source."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LINT = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(sys.argv[1], no_cache=True))"


def lint(folder):
    """Check the package that is in `folder`, which Python searches first."""
    words = [sys.executable, "-c", LINT, ROOT / ".importlinter"]
    return subprocess.run(words, cwd=folder, capture_output=True, encoding="utf-8")


def test_imports_point_down_and_only_compat_imports_mindformers():
    finished = lint(ROOT)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("file", "source", "complaint"),
    [
        ("training/planted.py", "def late():\n    import mindtrain.cluster", "training.planted -> mindtrain.cluster"),
        ("layers/planted.py", "import mindtrain.compat.registering", "layers.planted -> mindtrain.compat.registering"),
        ("data/planted.py", "import mindformers", "data.planted -> mindformers"),
        ("planted.py", "", "mindtrain.planted"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, file, source, complaint):
    shutil.copytree(ROOT / "mindtrain", tmp_path / "mindtrain", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "mindtrain" / file).write_text(source)
    finished = lint(tmp_path)
    assert finished.returncode == 1 and complaint in finished.stdout, finished.stdout + finished.stderr
