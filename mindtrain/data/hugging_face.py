"""`HFDataLoader`: anything that the `datasets` library reads, passed through a list of handlers."""

import glob
import re
from pathlib import Path, PurePath
from typing import Any, Literal

from mindtrain import registry
from mindtrain.config.schema import Component, Count, Index, parse
from mindtrain.data import tables
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.files.formats import data_files_in, format_of
from mindtrain.data.files.library_values import with_faithful_values, with_field_names
from mindtrain.data.files.record_files import is_parquet
from mindtrain.data.preparing import Handler, prepared, with_all_cores
from mindtrain.data.source import DataSource, Loader, Records
from mindtrain.data.table_methods import TABLE_METHODS, TableMethod
from mindtrain.errors import InputError, MissingInput, Problems
from mindtrain.splits import TRAINING, by_split, files_for, split_named_by

_WORKBOOKS = ("xlsx", "excel")
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text", *_WORKBOOKS)
_PATTERNS = {"text": "*.txt", **dict.fromkeys(_WORKBOOKS, "*.[xX][lL][sS][xX]")}
_LEFT_TO_LIBRARY = (".zip", ".zst", ".xz", ".bz2", ".lz4")
_MARKS_OF_SAVED = ("state.json", "dataset_dict.json")
Files = str | list[str]


class _Method(Component):
    """The arguments of a `datasets` method.

    They are typed here, because the library would not accept a quoted number or boolean.
    """

    n: Index | None = None
    num_shards: Count | None = None
    index: Index | None = None
    seed: Index | None = None
    contiguous: bool | None = None
    reverse: bool | list[bool] | None = None


def _whole_split(split: str) -> str:
    """Return the split's name without a slice, such as that of `train[:10%]`."""
    return re.split(r"[\[+]", split)[0]


def _has_dataset_card(folder: Path) -> bool:
    """A hub dataset's README starts with YAML that says which files are which split, and the library reads that."""
    if not (card := folder / "README.md").is_file():
        return False
    with card.open("rb") as file:
        return file.read(3) == b"---"


@registry.register("loader", "HFDataLoader", "CommonDataLoader")
class HFDataLoader(Loader):
    """Its keys for finding the data are those of `datasets.load_dataset`.

    Args:
        load_func: The function of the `datasets` library that reads `path`. `load_from_disk` is for a saved dataset.
        path: A format (`json`, `csv`, `parquet`, `arrow`, `text` or `xlsx`), a folder, or a hub dataset's name.
        data_files: The files or patterns to read, or a mapping from each split's name to those.
        split: The split to read, with any slice, such as `train[:10%]`.
        name: The configuration of a hub dataset that has several.
        data_dir: The subfolder of the dataset to read.
        revision: The branch, tag or commit of a hub dataset.
        cache_dir: The folder where the `datasets` library keeps what it downloads and converts.
        dataset_path: Stands for `path`, and wins over it.
        handler: The [handlers](#handlers) that the records pass through, in order. Methods of `datasets`, such as
            `take` and `rename_column`, are handlers too.
    """

    def __init__(
        self,
        source: DataSource,
        load_func: Literal["load_dataset", "load_from_disk"] = "load_dataset",
        path: str = "",
        data_files: Files | dict[str, Files] | None = None,
        split: str = "train",
        name: str | None = None,
        data_dir: str | None = None,
        revision: str | None = None,
        cache_dir: str | None = None,
        dataset_path: str = "",
        dataset_dir: str = "",
        shuffle: bool = True,
        num_samples: Count | None = None,
        handler: list[Component] | None = None,
        encoding: str | None = None,
        columns: dict[str, str] | None = None,
        sheet: str | None = None,
    ) -> None:
        self.source, self.key = with_all_cores(source), f"{source.key}.data_loader"
        self.file_options = FileOptions(prefix=f"{self.key}.", encoding=encoding, columns=columns or {}, sheet=sheet)
        self.load_func, self.split, self.shuffle, self.num_samples = load_func, split, shuffle, num_samples
        self.path, self.data_files = dataset_path or path, data_files
        self.options = {"name": name, "data_dir": data_dir, "revision": revision, "cache_dir": cache_dir}
        self.files_key = f"{self.key}.{'dataset_dir' if dataset_dir else 'data_files'}"
        if dataset_dir:
            self._point_at(dataset_dir)
        if not self.path:
            raise InputError(f"{self.key}.path: give a format such as json, a folder, or a hub dataset's name.")
        self.handlers: list[Handler] = []
        problems = Problems()
        for index, component in enumerate(handler or []):
            with problems.collect():
                self.handlers.append(self._handler(component, f"{self.key}.handler.{index}"))
        problems.raise_any()
        for built in self.handlers:
            self.seq_length = getattr(built, "seq_length", None) or self.seq_length
            self.packs |= getattr(built, "packs", False)

    def _point_at(self, name: str) -> None:
        """--train_dataset_dir sets dataset_dir, which means "the data is here", whatever else the recipe names."""
        place, names_format = Path(name).expanduser(), self.path in _FILE_FORMATS
        if any((place / mark).is_file() for mark in _MARKS_OF_SAVED) and not names_format:
            self.load_func, self.path = "load_from_disk", str(place)
            return
        if place.is_dir():
            files = [str(file) for file in self._files_in(place)]
        else:
            files = [name] * (place.is_file() or format_of(place) is not None)
        if not (files or names_format):
            self.path = name  # The library knows a hub dataset's name, and a folder that is laid out like one.
            return
        files = files or [name]
        stated = self.path if names_format else "json"  # Our own reader tells the formats apart by their content.
        self.load_func, self.path = "load_dataset", stated if stated == "text" else format_of(Path(files[0])) or stated
        # These keys chose a part of the data that the recipe named, and the files now stand for that part.
        self.data_files = {_whole_split(self.split): files}
        self.options |= dict.fromkeys(("name", "data_dir", "revision"))

    def _files_in(self, folder: Path) -> list[Path]:
        files = []
        if self.path in _FILE_FORMATS:
            files = sorted(folder.glob(_PATTERNS.get(self.path, f"*.{self.path}*")))
            # Excel keeps a lock file beside each workbook that is open.
            files = [file for file in files if not file.name.startswith("~$")]
        elif _has_dataset_card(folder):
            return []
        files = files or data_files_in(folder, self.files_key)
        asked = split_named_by(PurePath(_whole_split(self.split)))
        of_that_split = by_split(folder, files).get(asked) if asked not in (None, TRAINING) else None
        return of_that_split or files_for(self.files_key, folder, files)

    def _handler(self, component: Component, key: str) -> Handler:
        if not component.type:
            known = ", ".join([registry.choices("handler"), *TABLE_METHODS])
            raise InputError(f"{key}.type: this key is required. Choose from: {known}.")
        if component.type in TABLE_METHODS:
            seeded = {"seed": self.source.seed} if component.type == "shuffle" else {}
            options = parse(_Method, component.model_dump(), key).model_dump(exclude={"type"}, exclude_none=True)
            return TableMethod(component.type, seeded | options, key, self.source)
        return registry.build("handler", component, key, source=self.source, key_in_recipe=key)

    def load(self) -> Records:
        limit = TableMethod("take", {"n": self.num_samples}, f"{self.key}.num_samples", self.source)
        return prepared(self._read(), [*self.handlers, limit] if self.num_samples else self.handlers, self.source)

    def tokenizer(self) -> Any | None:
        return next((handler.tokenizer for handler in self.handlers if hasattr(handler, "tokenizer")), None)

    def _read(self) -> Records:
        files = self.data_files
        if self.path in _FILE_FORMATS and not self.options["data_dir"]:
            files = {
                split: self._expand(names)
                for split, names in (files if isinstance(files, dict) else {"train": files or []}).items()
            }
            local = [Path(file) for file in files.get(self.split, [])]
            if local and all(map(Path.is_file, local)) and self._reads_itself(local):
                return FileRecords(local, self.file_options)
            # The library takes every name as a pattern.
            files = {
                split: [name if "://" in name else glob.escape(name) for name in names]
                for split, names in files.items()
            }
        table = self._read_by_library(files)
        return with_faithful_values(with_field_names(table, self.file_options, f"'{self.path}'"))

    def _read_by_library(self, files: Any) -> Any:
        encoding = self.file_options.encoding
        if self.path in _WORKBOOKS:
            raise InputError(f"{self.key}.data_files: name local workbooks here, with no data_dir or slice of a split.")
        if self.file_options.sheet is not None:
            raise InputError(f"{self.key}.sheet: only a local workbook that is read with path: xlsx has sheets.")
        if encoding and (self.path in ("parquet", "arrow") or self.load_func == "load_from_disk"):
            raise InputError(f"{self.key}.encoding: it is for text, but this data is in Parquet or Arrow files.")
        library, options = tables.library(), self.options | ({"encoding": encoding} if encoding else {})
        try:
            if self.load_func == "load_dataset":
                table = library.load_dataset(self.path, data_files=files, split=self.split, **options)
            else:
                saved = library.load_from_disk(self.path)
                table = saved[self.split] if isinstance(saved, library.DatasetDict) else saved
        except (FileNotFoundError, ConnectionError) as error:
            raise MissingInput(f"{self.key}.path: cannot find '{self.path}' ({type(error).__name__}).") from None
        except Exception as error:
            cause = error.__cause__ or error
            advice = f". Give the files' encoding, such as gbk, as {self.key}.encoding." * isinstance(
                cause, UnicodeError
            )
            raise InputError(
                f"{self.key}: cannot read {files or self.path}: {type(cause).__name__}: {cause}{advice}"
            ) from None
        return table

    def _reads_itself(self, files: list[Path]) -> bool:
        """Whether our own readers take these files.

        The library's turn some text into dates and numbers, and cannot name a bad line.
        """
        if self.path in _WORKBOOKS:
            return True
        if self.path == "parquet":
            return not all(map(is_parquet, files))
        return self.path in ("json", "csv") and not any(file.suffix in _LEFT_TO_LIBRARY for file in files)

    def _expand(self, names: Files) -> list[str]:
        files: list[str] = []
        for name in [names] if isinstance(names, str) else names or [""]:
            path = str(Path(name).expanduser())
            matches = (
                [name] if "://" in name else [path] if Path(path).exists() else sorted(glob.glob(path, recursive=True))
            )
            if not name or not matches or Path(matches[0]).is_dir():
                raise MissingInput(f"{self.files_key}: there is no file '{name}'.")
            files += matches
        return files
