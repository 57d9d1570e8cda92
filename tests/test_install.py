"""The wheel, the import, the versions that are refused, and the Python API."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, metrics

import mindtrain


def python(*words, path=ROOT):
    environment = os.environ | {"PYTHONPATH": str(path), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_wheel_has_every_file_and_works_away_from_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("mindtrain", "configs", "scripts"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "source")
    files = {path.relative_to("source").as_posix() for path in Path("source").rglob("*") if path.is_file()}
    built = python("-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "./source")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(Path().glob("mindtrain-*.whl"))) as wheel:
        wheel.extractall("installed")
        packed = set(wheel.namelist())
    assert {name for name in files if name.startswith("mindtrain/")} <= packed
    assert {f"mindtrain/{name}" for name in files if name.startswith("configs/")} <= packed
    assert any(name.endswith(".data/scripts/msrun_launcher.sh") for name in packed)

    code = "import mindtrain as m; print(m.load_recipe('quickstart').train_dataset.data_loader.options['data_files'])"
    data = Path(python("-c", code, path=tmp_path / "installed").stdout.strip())
    assert data.is_file() and data.is_relative_to(tmp_path / "installed")


def test_importing_and_asking_for_help_load_nothing_heavy_and_write_nothing():
    code = (
        "import contextlib, sys, mindtrain.cli\n"
        "with contextlib.suppress(SystemExit): mindtrain.cli.main(['--help'])\n"
        "print(sorted({'numpy', 'pydantic', 'yaml'} & set(sys.modules)))\n"
        "mindtrain.load_recipe('quickstart')\n"
        "print(sorted({'mindspore', 'mindformers', 'transformers'} & set(sys.modules)))\n"
        "import mindtrain.data, mindtrain.runner\n"
        "print('mindformers' in sys.modules)"
    )
    said = python("-c", code).stdout
    assert "rehearse" in said and said.splitlines()[-3:] == ["[]", "[]", "False"]
    assert not list(Path().iterdir())


def test_an_unsupported_mindspore_gets_one_line(tmp_path):
    Path("mindspore").mkdir()
    Path("mindspore/__init__.py").write_text("raise ImportError('never imported')")
    Path("mindspore/version.py").write_text("__version__ = '2.10.0'")
    finished = python(ROOT / "run.py", "--config", "quickstart", path=tmp_path)
    advice = "mindtrain needs MindSpore 2.9.x: pip install 'mindspore~=2.9.0'"
    assert (finished.returncode, finished.stderr) == (1, f"error: MindSpore 2.10.0 is installed, but {advice}\n")


@pytest.mark.parametrize("minor", [9, 13])
def test_an_unsupported_python_gets_one_line(minor):
    finished = python("-c", f"import sys, typing; sys.version_info = (3, {minor}, 0); import mindtrain.cli")
    assert finished.returncode == 1
    assert finished.stderr == f"error: this is Python 3.{minor}, but mindtrain needs 3.10, 3.11 or 3.12.\n"


def test_the_example_of_the_python_api():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in mindtrain.__all__ if f"`{name}" not in page or not getattr(mindtrain, name)] == []
    # The pages' callback, task and optimiser join the first example's run.
    both = page + (ROOT / "docs/architecture.md").read_text()
    first, *classes = (block.split("```")[0] for block in both.split("```python\n")[1:])
    keys = '"task.type": "focal", "optimizer": {"type": "NormalisedSGD"}'
    keys += ', "callbacks": [{"type": "NormOfGain", "every": 2}]'
    Path("example.py").write_text("".join(classes) + first.replace("recipe, {", f"recipe, {{{keys}, "))
    finished = python("example.py")
    assert finished.returncode == 0, finished.stderr[-2000:]
    steps = metrics(output := next(Path("output").iterdir()))
    assert [step["lr"] for step in steps] == pytest.approx([0.004, 0.004, 0.002])
    assert all(step["loss"] == step["focal_loss"] < step["lm_loss"] for step in steps)
    assert (output / "gains_0.txt").read_text().split()[:2] == ["2", str(steps[1]["loss"])]
