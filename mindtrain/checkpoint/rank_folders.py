"""MindFormers' rank_N/ folders, merged into whole tensors by MindSpore's own transform."""

import hashlib
import json
import logging
import re
import shutil
from pathlib import Path

import mindspore as ms

from mindtrain.checkpoint.importing import open_file
from mindtrain.errors import InputError
from mindtrain.locks import locked

logger = logging.getLogger(__name__)


def rank_files(folder: Path) -> dict[str, Path]:
    """Return each rank's last file: the one that its meta.json names, or its only one."""
    files = {}
    for rank in sorted(
        path for path in folder.glob("rank_*") if path.is_dir() and re.fullmatch(r"rank_\d+", path.name)
    ):
        found = sorted([*rank.glob("*.ckpt"), *rank.glob("*.safetensors")])
        if len(found) > 1 and (rank / "meta.json").exists():
            try:
                found = [rank / Path(json.loads((rank / "meta.json").read_bytes())["last_ckpt_file"]).name]
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{rank / 'meta.json'} does not name a last_ckpt_file.") from None
        if len(found) != 1:
            raise InputError(f"{rank} holds {len(found)} checkpoint files, and no meta.json that says which to load.")
        files[rank.name] = found[0]
    saved_at = {match[0] for file in files.values() if (match := re.search(r"-\d+_\d+$", file.stem))}
    if len(saved_at) > 1:
        raise InputError(f"The ranks in {folder} were last saved at different steps: {', '.join(sorted(saved_at))}.")
    return files


def merged(files: dict[str, Path], strategy: str, output_dir: Path) -> Path:
    """Return a folder of whole tensors. One process merges, and the others, and later runs, reuse its result."""
    source = Path(strategy).expanduser()
    strategies = sorted(source.glob("*.ckpt")) if source.is_dir() else [source]
    if not strategies or not strategies[0].is_file():
        raise InputError(f"src_strategy_path_or_dir: there is no strategy file at '{strategy}'.")
    for file in files.values():
        open_file(file)  # This refuses a pickle or a truncated file by name, before MindSpore reads it.
    inputs = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in (*files.values(), *strategies)
    ]
    root = output_dir / "transformed_checkpoint"
    result, work = root / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16], root / "in_progress"
    root.mkdir(parents=True, exist_ok=True)
    with locked(root / ".lock"):
        if not result.exists():
            logger.info(f"Merging {len(files)} ranks' files into {result}.")
            shutil.rmtree(work, ignore_errors=True)
            try:
                _transform(files, source, work).rename(result)
            except Exception as error:
                raise InputError(
                    f"src_strategy_path_or_dir: MindSpore could not merge the ranks with {source}: {error}"
                ) from None
            finally:
                shutil.rmtree(work, ignore_errors=True)
    return result


def _transform(files: dict[str, Path], strategy: Path, work: Path) -> Path:
    for rank, file in files.items():
        (work / "ranks" / rank).mkdir(parents=True)
        (work / "ranks" / rank / f"part_{rank}{file.suffix}").symlink_to(file.resolve())
    if strategy.is_dir():
        ms.parallel.merge_pipeline_strategys(str(strategy), str(work / "strategy.ckpt"))
        strategy = work / "strategy.ckpt"
    file_format = next(iter(files.values())).suffix[1:]
    ms.parallel.transform_checkpoints(
        str(work / "ranks"), str(work / "whole"), "whole", str(strategy), output_format=file_format
    )
    return work / "whole" / "rank_0"
