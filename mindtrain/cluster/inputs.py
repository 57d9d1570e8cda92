"""From a recipe that has `data_url`, `train_url` or obs:// paths to one that names only local files."""

import glob
import logging
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from mindtrain.cluster.downloads import downloaded
from mindtrain.cluster.mirror import upload_address
from mindtrain.config.operations import checked_address, is_address
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

_PLACEHOLDER = "${data_url}"
_DESTINATION = re.compile(r"data_url|train_url|remote_save_url|callbacks\..*")
_WRITTEN = re.compile(
    r"output_dir|profile_output|download_dir|filepath_prefix|.*(tensorboard_dir|save_graphs_path|compile_cache_path)"
)
_DATA_PATH = re.compile(
    r"(train|eval)_dataset\.data_loader\.(.+\.)?"
    r"(dataset_dir|dataset_files|dataset_path|data_dir|data_files|data_path|annotation_file|image_dir)(\..+)?"
)
_OTHER_PATH = re.compile(r"pretrained_model_dir|load_checkpoint|.*\.(checkpoint_name_or_path|vocab_file)")


def with_local_inputs(recipe: Recipe, downloads: bool = True) -> Recipe:
    """Without `downloads`, addresses stay as they are, and so count as missing files."""
    texts = dict(_texts(recipe.model_dump(by_alias=True)))
    changes: dict[str, Any] = {}
    if recipe.train_url and not is_address(recipe.train_url):
        changes["output_dir"] = texts["output_dir"] = recipe.train_url
    if folder := _data_folder(recipe, downloads):
        changes |= _found_in(folder, texts, recipe)
    elif not recipe.data_url and (key := next((key for key, text in texts.items() if _PLACEHOLDER in text), None)):
        raise InputError(f"{key}: it uses {_PLACEHOLDER}, but data_url is not set.")
    for key, text in texts.items():
        if is_address(text) and not _DESTINATION.fullmatch(key):
            _check_readable(key, text)
            if key == "load_checkpoint" and _is_own_output(text, recipe):
                changes[key] = ""
            elif downloads:
                changes[key] = str(downloaded(text, key, recipe))
    return with_overrides(recipe, changes) if changes else recipe


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string in the recipe, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}".lstrip("."))


def _check_readable(key: str, address: str) -> None:
    if _WRITTEN.fullmatch(key):
        raise InputError(f"{key}: this must be a local folder. To upload the outputs, give the address as train_url.")
    try:
        checked_address(address)
    except ValueError as error:
        raise InputError(f"{key}: {error}.") from None


def _is_own_output(address: str, recipe: Recipe) -> bool:
    """A run that resumes looks in its own bucket anyway, and fetches only the checkpoint that it needs."""
    own = upload_address(recipe)
    places = (own[1].rstrip("/"), own[1].rstrip("/") + "/checkpoint") if own else ()
    return bool(recipe.resume_training) and recipe.trains and address.rstrip("/") in places


def _data_folder(recipe: Recipe, downloads: bool) -> Path | None:
    if is_address(recipe.data_url):
        return downloaded(recipe.data_url, "data_url", recipe, must_be_folder=True) if downloads else None
    if not recipe.data_url:
        return None
    folder = Path(recipe.data_url).expanduser().absolute()
    if folder.is_file():
        raise InputError(f"data_url: '{recipe.data_url}' is a file. Give the folder that holds it.")
    if not folder.is_dir():
        raise InputError(f"data_url: there is no folder '{recipe.data_url}'.")
    if next(_files_in(folder), None) is None:
        raise InputError(f"data_url: the folder '{recipe.data_url}' is empty.")
    return folder


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("[!.]*") if path.is_file())


def _found_in(folder: Path, texts: dict[str, str], recipe: Recipe) -> dict[str, str]:
    """Return the recipe's paths that `folder` has a counterpart of."""
    found = {}
    for key, text in texts.items():
        is_data = bool(_DATA_PATH.fullmatch(key))
        if _PLACEHOLDER in text:
            found[key] = text.replace(_PLACEHOLDER, str(folder))
        elif text and not is_address(text) and (is_data or (_OTHER_PATH.fullmatch(key) and not Path(text).exists())):
            parts = [part for part in PurePath(text).parts if part not in ("/", "..")]
            tails = ("/".join(parts[start:]) for start in range(len(parts)))
            if tail := next((tail for tail in tails if _matches(folder, tail)), None):
                found[key] = str(folder / tail)
    loader = f"{'train' if recipe.trains else 'eval'}_dataset.data_loader."
    has_data = any(key.startswith(loader) and _DATA_PATH.fullmatch(key) for key in found)
    if not has_data and not any(_PLACEHOLDER in text for text in texts.values()):
        found |= _as_the_data(folder, {key: text for key, text in texts.items() if key.startswith(loader)}, found)
    for key, path in found.items():
        logger.info(f"{key} is {path}, from data_url.")
    return found


def _matches(folder: Path, pattern: str) -> bool:
    # The prefix of an indexed corpus names two files.
    return (folder / f"{pattern}.idx").exists() or bool(glob.glob(pattern, root_dir=folder, recursive=True))


def _as_the_data(folder: Path, loader: dict[str, str], taken: dict[str, str]) -> dict[str, str]:
    """The folder has nothing under the recipe's names. Use it where there is no doubt, and never other data."""
    paths = {key: text for key, text in loader.items() if _DATA_PATH.fullmatch(key)}
    if not loader or any(map(is_address, paths.values())):
        return {}
    files = sorted(path for path in _files_in(folder) if str(path) not in taken.values())
    key = next((key for key in paths if paths[key]), next(iter(paths), next(iter(loader)).rpartition(".")[0]))
    if key.endswith("_dir") and not taken:
        return {key: str(folder)}
    kinds = (".json", ".jsonl") if ".json" in paths.get(key, "") else (PurePath(paths.get(key, "")).suffix,)
    alike = [path for path in files if path.suffix in kinds]
    if len(alike) == 1 and len(paths) == 1:
        return {key: str(alike[0])}
    names = ", ".join(str(path.relative_to(folder)) for path in files[:5]) + ", ..." * (len(files) > 5)
    raise InputError(
        f"data_url: {folder} has nothing that matches {key} '{paths.get(key, '')}'. "
        f"It holds {names or 'nothing else'}. "
        f"Set that key to a name or pattern in the folder, or use {_PLACEHOLDER} in the recipe."
    )
