"""Rewriting a recipe that has `data_url`, `train_url` or obs:// paths, so that it names only local files."""

import glob
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mindtrain.checkpoint.mirror import upload_address
from mindtrain.config.operations import checked_address, is_address
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.config.spellings import DATA_PATHS
from mindtrain.errors import InputError
from mindtrain.splits import is_for_the_other_use, split_named_by
from mindtrain.storage.downloads import downloaded

logger = logging.getLogger(__name__)

_PLACEHOLDER = "${data_url}"
_DESTINATION = re.compile(r"data_url|train_url|remote_save_url|callbacks\..*")
_WRITTEN = re.compile(
    r"output_dir|profile_output|download_dir|filepath_prefix|.*(tensorboard_dir|save_graphs_path|compile_cache_path)"
)
_DATA_PATH = re.compile(
    r"(train|eval)_dataset\.(mix\.\d+\.)?data_loader\.(.+\.)?"
    rf"({'|'.join(DATA_PATHS)}|data_dir|data_path|image_dir)(\..+)?"
)
_OTHER_PATH = re.compile(
    r"pretrained_model_dir|load_checkpoint|task\.reference_model|.*\.(checkpoint_name_or_path|vocab_file|adapter_dir)"
)
_UNFILLED = re.compile(r"|/?path/.*")
"""Matches an empty path, and the placeholders that MindFormers' recipes have in place of one."""


class _Match(NamedTuple):
    """A path from the recipe, split into the ending that exists in the `data_url` folder and the part before that."""

    start: PurePath
    ending: str
    files: set[str]


def with_local_inputs(recipe: Recipe, downloads: bool = True) -> Recipe:
    """Return the recipe with local paths.

    Without `downloads`, addresses are left as they are, and count as missing files.
    """
    texts = dict(_texts(recipe.model_dump(by_alias=True)))
    changes: dict[str, Any] = {}
    if recipe.local_train_url:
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


def with_model_config(recipe: Recipe) -> Recipe | None:
    """Return a recipe that describes the model, having downloaded no more than its config.json.

    Return None if the model may be somewhere inside a bucket's `data_url`.
    """
    local = with_local_inputs(recipe, downloads=False)
    folder = local.pretrained_model_dir
    if is_address(folder):
        config = downloaded(f"{folder.rstrip('/')}/config.json", "pretrained_model_dir", recipe)
        return with_overrides(local, {"pretrained_model_dir": str(config.parent)})
    return None if folder and is_address(recipe.data_url) and not Path(folder).expanduser().is_dir() else local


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
    """Whether `load_checkpoint` names the address that this run uploads to.

    That address is not downloaded whole, because a resumed run looks there anyway, and fetches only the checkpoint that
    it needs.
    """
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
    """Return the new value of each key whose path is found in `folder`."""
    found, matches = {}, {}
    for key, text in texts.items():
        is_sought = _DATA_PATH.fullmatch(key) or (_OTHER_PATH.fullmatch(key) and not Path(text).exists())
        if _PLACEHOLDER in text:
            found[key] = text.replace(_PLACEHOLDER, str(folder))
        elif is_sought and not is_address(text) and (match := _longest_ending(folder, text)):
            matches[key], found[key] = match, str(folder / match.ending)
    _refuse_mix_ups(folder, matches, texts)
    name = "train_dataset" if recipe.trains or recipe.holds_out else "eval_dataset"
    is_mix = any(key.startswith(f"{name}.mix.") for key in texts)
    loader = f"{name}." if is_mix else f"{name}.data_loader."
    has_data = any(key.startswith(loader) and _DATA_PATH.fullmatch(key) for key in found)
    if not has_data and not any(_PLACEHOLDER in text for text in texts.values()):
        own = {key: text for key, text in texts.items() if key.startswith(loader)}
        found |= _as_the_data(folder, own, found, is_mix)
    for key, path in found.items():
        logger.info(f"{key} is {path}, from data_url.")
    return found


def _longest_ending(folder: Path, text: str) -> _Match | None:
    parts = PurePath(text).parts
    for start, part in enumerate(parts):
        if part != "/" and ".." not in parts[start:]:
            ending = "/".join(parts[start:])
            # The prefix of a Megatron corpus stands for two files. A name that exists is never read as a pattern.
            files = {name for name in (ending, f"{ending}.idx") if (folder / name).exists()}
            if files := files or set(glob.glob(ending, root_dir=folder, recursive=True)):
                return _Match(PurePath(*parts[:start]), ending, files)
    return None


def _refuse_mix_ups(folder: Path, matches: dict[str, _Match], texts: dict[str, str]) -> None:
    """Refuse paths that would become the same file, or another split's, once their leading folders are dropped."""
    advice = f"Put the files in folders of the recipe's names, or write each path from {_PLACEHOLDER}."
    for (key, match), (other_key, other) in itertools.combinations(matches.items(), 2):
        if match.start != other.start and (shared := match.files & other.files):
            raise InputError(
                f"data_url: {key} '{texts[key]}' and {other_key} '{texts[other_key]}' "
                f"would both be {folder / min(shared)}. {advice}"
            )
    for key, match in matches.items():
        if _DATA_PATH.fullmatch(key) and not is_for_the_other_use(PurePath(texts[key]), key):
            for name in sorted(match.files) if match.start.parts else ():
                if is_for_the_other_use(PurePath(name), key):
                    raise InputError(f"data_url: {key} '{texts[key]}' would take in {folder / name}. {advice}")


def _as_the_data(folder: Path, loader: dict[str, str], taken: dict[str, str], is_mix: bool) -> dict[str, str]:
    """Decide whether the folder itself, or its only file, is the data, when none of the recipe's paths is found in it.

    The folder may stand for a folder that the recipe names. A file never stands for a file of another name.
    """
    paths = {key: text for key, text in loader.items() if _DATA_PATH.fullmatch(key)}
    if not loader or any(map(is_address, paths.values())):
        return {}
    files = sorted(path.relative_to(folder) for path in _files_in(folder) if str(path) not in taken.values())
    key = next((key for key in paths if paths[key]), next(iter(paths), next(iter(loader)).rpartition(".")[0]))
    text = paths.get(key, "")
    suffix, is_unfilled = PurePath(text).suffix, bool(_UNFILLED.fullmatch(text))
    # Nothing says which member of a mix the folder would be for.
    usable = [] if is_mix else [file for file in files if not is_for_the_other_use(file, key)]
    if key.endswith(("dataset_dir", "data_dir")) and not (taken or is_mix):
        # The loaders tell a folder's splits apart by name. Data only in subfolders belongs to a folder of another name.
        has_own_split = len(usable) == len(files) or any(map(split_named_by, usable))
        has_data_on_top = any(len(file.parts) == 1 and file.stem.upper() != "README" for file in usable)
        if has_own_split and (is_unfilled or (has_data_on_top and not suffix)):
            return {key: str(folder)}
    alike = [file for file in files if file.suffix in ((".json", ".jsonl") if ".json" in text else (suffix,))]
    if is_unfilled and len(alike) == len(paths) == 1 and alike[0] in usable:
        return {key: str(folder / alike[0])}
    names = ", ".join(map(str, files[:5])) + ", ..." * (len(files) > 5)
    raise InputError(
        f"data_url: {folder} has nothing that matches {key} '{text}'. It holds {names or 'nothing else'}. "
        f"Set that key to a name or pattern in the folder, or use {_PLACEHOLDER} in the recipe."
    )
