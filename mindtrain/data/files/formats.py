"""The format that a data file's name says it has, under the name that the `datasets` library gives it."""

from pathlib import Path, PurePath

from mindtrain.errors import InputError

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **{".parquet": "parquet", ".arrow": "arrow", ".txt": "text", ".xlsx": "xlsx"},
}
_COMPRESSED = (".gz", ".zip", ".zst", ".xz", ".bz2", ".lz4")


def format_of(path: PurePath) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return _FORMAT_OF_SUFFIX.get(inner.suffix.lower())


def data_files_in(folder: Path, key: str) -> list[Path]:
    """Return the data files that lie directly in a folder. They must be of one format."""
    # Excel keeps a lock file beside each workbook that is open.
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith((".", "~$")))
    files = [file for file in files if format_of(file) and file.stem.upper() not in ("README", "LICENSE")]
    if other := next((file for file in files if format_of(file) != format_of(files[0])), None):
        raise InputError(
            f"{key}: '{folder}' holds both {files[0].name} and {other.name}, so it is not clear which is the data. "
            "Name the file itself, or give the files of one format a folder of their own."
        )
    return files
