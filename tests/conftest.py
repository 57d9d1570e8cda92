import atexit
import os
import shutil
import tempfile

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
