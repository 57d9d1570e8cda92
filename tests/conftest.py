import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("GLOG_v", "3")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# One cache serves the whole run, because the virtual cards' toolkit takes ten seconds to build.
os.environ["XDG_CACHE_HOME"] = _CACHE = tempfile.mkdtemp(prefix="mindtrain-test-cache-")
os.environ.pop("MINDTRAIN_ROW_CACHE_GIB", None)
atexit.register(shutil.rmtree, _CACHE, ignore_errors=True)

# MindSpore's threads spin while they wait, so test processes that share a core slow each other several times over.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers] or cores)

import pytest  # noqa: E402

_FOLDERS_OF_SHORT_FILES = ("config", "data")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only what compiles nothing and downloads nothing")


def pytest_configure(config):
    # xdist would hand out the files with the most tests first, and those with the fewest are the longest.
    config.option.loadscopereorder = False
    if config.option.quick:
        # A test that needs the hub, and is not marked slow, then fails even where the model is already cached.
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.join(_CACHE, "hub")}


def pytest_collection_modifyitems(config, items):
    """Slow files start first and short ones last, so that neither process waits long for the other at the end."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    slow_files = {item.path for item in slow}
    items.sort(key=lambda item: (item.path.parent.name in _FOLDERS_OF_SHORT_FILES, item.path not in slow_files))
    if config.option.quick:
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def _is_slow_to_start(command):
    """System tools take no time. Nor does Python with -S, such as a run's heartbeat, because it loads no package."""
    program, *words = command if isinstance(command, list | tuple) else [command]
    is_python = Path(program).parent == Path(sys.executable).parent
    return (is_python and "-S" not in words) or Path(program).name in ("bash", "c++")


@pytest.fixture(scope="session", autouse=True)
def _keep_quick_runs_quick(request):
    """With --quick, a test is skipped as it starts to compile or starts a program, so no mark can be forgotten."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.option.quick:
            from mindspore.graph import api

            start = subprocess.Popen.__init__

            def start_unless_slow(process, args, *rest, **options):
                if _is_slow_to_start(args):
                    pytest.skip("it starts a program")
                start(process, args, *rest, **options)

            patch.setattr(subprocess.Popen, "__init__", start_unless_slow)
            for compiler in (api._CellGraphExecutor, api._JitExecutor):
                patch.setattr(compiler, "compile", lambda *_, **__: pytest.skip("it compiles a graph"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _keep_pytorch_out_of_child_processes():
    """transformers imports PyTorch if it can, which takes three seconds. Only this process compares with it."""
    import transformers  # noqa: F401

    os.environ["USE_TORCH"] = "0"


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _start_with_no_prepared_rows():
    shutil.rmtree(os.path.join(_CACHE, "mindtrain", "rows"), ignore_errors=True)
