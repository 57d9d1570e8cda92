"""Keeping compiled graphs on disk, for the next start of the same job.

MindSpore's own cache notices only changes to the entry script and what that imports, so after an edit to the recipe it
would run the old graph. Here each job has a folder of its own, named after everything that shapes its graphs.
"""

import contextlib
import gc
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import mindspore as ms

from mindtrain import internals, registry
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.parallel.device import ascend_name
from mindtrain.parallel.host_group import HostGroup
from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

FOLDER = "compile_cache"
_COMPLETE = "complete"
_NOT_IN_THE_GRAPH = {
    *("output_dir", "load_checkpoint", "resume_training", "accept_changes", "callbacks", "predict_data"),
    *("progress_bar", "wandb", "swanlab"),
}
_COMPILER_VARIABLES = ("MS_DEV_", "MS_SIMULATION_", "MS_JIT_", "ASCEND_HOME_PATH")
_KINDS_IN_THE_GRAPH = ("model", "task", "optimizer", "wrapper")
_is_first_job = True


@contextlib.contextmanager
def compiling(job: Job, hosts: HostGroup, kernels: KernelChoice) -> Iterator[None]:
    """Parsing a model makes millions of objects, and Python's collector would spend a sixth of the time on them."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with compile_cache(job, hosts, kernels):
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def compile_cache(job: Job, hosts: HostGroup, kernels: KernelChoice) -> Iterator[None]:
    """Load the graphs that are compiled within, or else save them, if the recipe asks for that."""
    global _is_first_job
    recipe, context = job.recipe, job.recipe.context
    wants_compilers_files = context.save_graphs or recipe.only_save_strategy
    is_usable = kernels.chip is not None and context.mode == ms.GRAPH_MODE and not wants_compilers_files
    # MindSpore fixes the folder once in a process.
    if not (context.enable_compile_cache and is_usable and _is_first_job):
        yield
        return
    _is_first_job = False
    root = Path(context.compile_cache_path or recipe.output_path / FOLDER).expanduser().absolute()
    key = fingerprint(job, kernels)
    folder = root / key / f"rank_{hosts.rank}"
    key_file, complete = folder / "key", folder / _COMPLETE
    # A rank that loaded its graphs would wait a whole compile for one that could not.
    is_here = os.path.exists(complete)
    if is_saved := not hosts.any(not is_here):
        logger.info(f"Using the graphs in {folder}.")
    else:
        if is_here:
            logger.info(f"Not every rank has its graphs in {root}, so all compile them again.")
        hosts.patiently(lambda: _begin_afresh(folder, key_file, key))
    with internals.caching_graphs(folder.parent, key_file):
        yield
    if not is_saved:
        complete.touch()


def _begin_afresh(folder: Path, key_file: Path, key: str) -> None:
    try:
        (folder / _COMPLETE).unlink(missing_ok=True)  # This goes first, in case the process is killed meanwhile.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        key_file.write_text(key)
    except OSError as error:
        raise InputError(f"context.compile_cache_path: cannot write to {folder}: {error.strerror}.") from None


def fingerprint(job: Job, kernels: KernelChoice) -> str:
    recipe = job.recipe
    facts = [
        recipe.model_dump(exclude=_NOT_IN_THE_GRAPH),
        job.choice.config.model_dump(),
        job.meta_model.adaptation.model_dump(),
        [job.choice.model_class, job.layout, job.rows, job.total_steps],
        [kernels.chip, ascend_name(), kernels.verifies, kernels.assumes_balance, kernels.saturates, ms.__version__],
        {name: value for name, value in os.environ.items() if name.startswith(_COMPILER_VARIABLES)},
    ]
    digest = hashlib.sha256(json.dumps(facts, default=repr, sort_keys=True).encode())
    read_by_compiler = (
        recipe.context.ascend_config.parallel_speed_up_json_path,
        recipe.parallel.strategy_to_load,
    )
    for file in [*source_files(), *map(Path, filter(None, read_by_compiler))]:
        digest.update(file.read_bytes() if file.is_file() else b"")
    return digest.hexdigest()[:20]


def source_files() -> list[Path]:
    """Return our files, those of the packages that registered a class, and any loaded file that is not installed."""
    classes = [cls for kind in _KINDS_IN_THE_GRAPH for cls in registry.registered(kind).values()]
    packages = {base.__module__.partition(".")[0] for cls in classes for base in cls.__mro__} - {"mindspore"}
    files = set(Path(__file__).parents[1].rglob("*.py"))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        is_installed = "-packages" in file or file.startswith(os.path.dirname(os.__file__))
        if file.endswith(".py") and (name.partition(".")[0] in packages or not is_installed):
            files.add(Path(file))
    return sorted(files)
