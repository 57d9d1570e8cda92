"""The keys of the row cache. A key covers the records, the handlers' settings, and the code that prepares the rows."""

import contextlib
import functools
import importlib.metadata
import inspect
import pickle
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import xxhash

from mindtrain.data.cache.file_cache import stamps_of
from mindtrain.data.digests import Digest, digest_of_files, digest_of_values, quick_digest_of_files
from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.source import DataSource, Records, each_record, origin_of
from mindtrain.data.tables import Table, is_library_table

_LIBRARIES = (
    *("transformers", "tokenizers", "jinja2", "sentencepiece", "tiktoken", "jieba"),
    *("datasets", "pyarrow", "openpyxl", "numpy"),
)
_ROWS_PER_READ = 1024
_QUICK_BYTES = 2**28


def _digest_of_code(package: Path) -> str:
    digest = xxhash.xxh3_128()
    for pattern in ("*.py", "config/*.py", "data/**/*.py", "data/**/*.jinja"):
        for file in sorted(package.glob(pattern)):
            digest.update(xxhash.xxh3_128_digest(file.read_bytes()))
    return digest.hexdigest()


# The code is hashed on import, because an upgrade can change the files while this process still runs the old code.
_CODE = _digest_of_code(Path(__file__).parents[2])


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": sys.version}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _is_ours(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("mindtrain.")


def has_key(handler: object) -> bool:
    """Whether a handler can be cached.

    A user's class must define `cache_key` itself, because an inherited one would not cover what the class changes.
    """
    return hasattr(handler, "cache_key") and (_is_ours(type(handler)) or "cache_key" in vars(type(handler)))


def key_of_handler(handler: Any) -> object:
    return _key_of_class(type(handler)), handler.cache_key()


def key_of_tokenizer(tokenizer: Any) -> str:
    """Hash the files that a tokenizer saves and the code of its class, which together decide its output."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = digest_of_files(sorted(filter(Path.is_file, Path(folder).rglob("*"))))
    return digest_of_values(saved, _key_of_class(type(tokenizer)))


def _key_of_class(kind: type) -> object:
    """Identify a class by its name, and by the source of each of its classes and bases that is not mindtrain's."""
    files = []
    for base in kind.__mro__:
        with contextlib.suppress(OSError, TypeError):
            files += [] if _is_ours(base) else [xxhash.xxh3_128_hexdigest(Path(inspect.getfile(base)).read_bytes())]
    return kind.__qualname__, files


def key_of_rows(source: DataSource, *inputs: object) -> str:
    """Return the key of an entry.

    A hit replaces the whole summary, so the key also covers what the summary holds so far.
    """
    pairs = source.reads_pairs, source.pair_use
    of_source = source.key, source.vocab_size, source.ignore_token_id, pairs, source.summary.model_dump()
    return digest_of_values(_CODE, _versions(), of_source, inputs)


def key_of_files(files: Sequence[Path], quickly: bool = False) -> object | None:
    """Identify files by their contents and names. The names matter because a cached summary quotes them."""
    digest = quick_digest_of_files(files) if quickly else digest_of_files(files)
    return digest and (list(map(str, files)), digest)


def key_of_records(records: Records, source: DataSource, quickly: bool = False) -> object | None:
    """Identify records by their contents.

    Return None if they cannot be hashed; with `quickly`, also if they are large and their hash is not yet known.
    """
    if type(records) is FileRecords:
        contents = key_of_files(records.files, quickly)
        if contents is None or stamps_of(records.files) != records.stamps:
            return None
        return contents, records.options, records.limit
    if type(records) is Table:
        hashed = Digest()
        hashed.add(*(array for column in records.columns.values() for array in column))
        return list(records.columns), str(hashed)
    if _is_stored_by_library(records):
        return _key_of_library_table(records, quickly)
    return _key_of_any(records, source)


def _is_stored_by_library(records: Any) -> bool:
    """Whether the records are a `datasets` table that has no transform or format of the user's to change them."""
    if not is_library_table(records):
        return False
    transform = records.format["format_kwargs"].get("transform")
    return records.format["type"] is None or _is_ours(getattr(transform, "func", None))


def _key_of_library_table(table: Any, quickly: bool) -> object | None:
    """Hash a `datasets` table's contents. The library's own fingerprint follows only the files' names and times."""
    import pyarrow

    if quickly and table.data.nbytes > _QUICK_BYTES:
        return None
    digest = xxhash.xxh3_128()
    for rows in table.with_format("arrow").iter(_ROWS_PER_READ):
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, rows.schema) as writer:
            writer.write_table(rows)
        digest.update(stream.getvalue())
    return digest.hexdigest(), table.info.builder_name, table.format["type"], table.format["columns"]


def _key_of_any(records: Records, source: DataSource) -> str | None:
    """Hash any other records through pickle, which tells `1.50` from `1.5` and covers arrays.

    The pickles are never loaded.
    """
    digest = xxhash.xxh3_128()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=4)
    # Without the memo, equal values give equal bytes whether or not they are one object.
    pickler.fast = True
    for index, record in enumerate(each_record(records, f"Hashing {source.key}")):
        try:
            pickler.dump((dict(record), origin_of(records, index, source)))
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError):
            return None
    return digest.hexdigest()
