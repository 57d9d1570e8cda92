"""Running records through their handlers, with the result taken from the cache where possible.

Consecutive handlers that have a `cache_key` are cached together, and any other handler always runs. For `check`, only a
sample of large data is prepared.
"""

import copy
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mindtrain.data.cache import row_cache
from mindtrain.data.cache.cache_keys import has_key, key_of_files, key_of_handler, key_of_records, key_of_rows
from mindtrain.data.cache.file_cache import stamps_of
from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.sampling import sample_of
from mindtrain.data.source import DataSource, Records, is_empty
from mindtrain.data.table_methods import MethodFailed, TableMethod
from mindtrain.data.tables import Table
from mindtrain.machine import usable_cores

logger = logging.getLogger(__name__)

Handler = Callable[[Records], Records]
_MAX_WORKERS = 32
"""One process reads the records for all the workers, and cannot keep more than this many busy."""


def with_all_cores(source: DataSource) -> DataSource:
    """Default to one worker for each core, because the other ranks wait while one prepares the data."""
    if source.section.num_parallel_workers is not None:
        return source
    processes = source.section.python_multiprocessing is not False
    section = source.section.model_copy(update={"python_multiprocessing": processes})
    return replace(source, section=section, workers=min(usable_cores(), _MAX_WORKERS))


def prepared(records: Records, handlers: Sequence[Handler], source: DataSource) -> Records:
    last_run: list[Handler] = []
    for is_keyed, run in itertools.groupby(handlers, has_key):
        if is_keyed:
            last_run = list(run)
        else:
            records, last_run = _through(_cached(records, last_run, source), list(run)), []
    # A user's handler may count or compare records, so only the handlers after the last such one may be given a sample.
    can_sample = source.sample_size and all(map(has_key, handlers[-1:])) and not source.summary.records
    if can_sample and (sampled := _from_sample(records, last_run, source)) is not None:
        return sampled
    return _cached(records, last_run, source)


def built_from_files(files: Sequence[Path], settings: object, source: DataSource, build: Callable[[], Table]) -> Table:
    """Return `build()`, which must depend on nothing but `files` and `settings`, from the cache if it is there."""
    stamps, contents = stamps_of(files), key_of_files(files)
    key = key_of_rows(source, contents, settings)
    return row_cache.find_or_build(
        key, source, build, lambda: (stamps_of(files), key_of_files(files)) == (stamps, contents)
    )


def _through(records: Records, handlers: Sequence[Handler]) -> Records:
    for handler in handlers:
        if is_empty(records):
            break
        records = handler(records)
    return records


def _leading_methods(handlers: Sequence[Handler]) -> list[TableMethod]:
    methods = []
    for handler in handlers:
        if not isinstance(handler, TableMethod):
            break
        methods.append(handler)
    return methods


def _is_worth_caching(handlers: Sequence[Handler], source: DataSource) -> bool:
    return len(_leading_methods(handlers)) < len(handlers) and source.summary.share_read == 1


def _key(contents: object, handlers: Sequence[Handler], source: DataSource) -> str:
    return key_of_rows(source, contents, list(map(key_of_handler, handlers)))


def _cached(records: Records, handlers: Sequence[Handler], source: DataSource) -> Records:
    contents = key_of_records(records, source) if _is_worth_caching(handlers, source) else None
    if contents is None:
        return _through(records, handlers)
    return row_cache.find_or_build(
        _key(contents, handlers, source),
        source,
        lambda: _through(records, handlers),
        lambda: not isinstance(records, FileRecords) or key_of_records(records, source) == contents,
    )


def _from_sample(records: Records, handlers: Sequence[Handler], source: DataSource) -> Records | None:
    """Prepare only a sample.

    Return None if all the data must be prepared, because it is small or a sample would mislead.
    """
    assert source.sample_size
    contents = key_of_records(records, source, quickly=True) if _is_worth_caching(handlers, source) else None
    if contents is not None and (table := row_cache.find(_key(contents, handlers, source), source)) is not None:
        return table
    # Leading methods that select records, such as `skip`, run on all of the data, because that needs no tokenising.
    choosing = _leading_methods(handlers)
    while choosing and choosing[-1].keeps_every_record:
        choosing.pop()
    rest = handlers[len(choosing) :]
    later = [each for each in rest if isinstance(each, TableMethod) and not each.keeps_every_record]
    if any(method.most_kept is None for method in later):
        return None
    if (sample := sample_of(_through(records, choosing), source, may_spread=not later)) is None:
        return None
    before = copy.deepcopy(source.summary)
    records, share = sample
    size, source.summary.share_read = len(records), share
    try:
        for handler in rest:
            if isinstance(handler, TableMethod) and (most := handler.most_kept):
                # On the full data, `take` would keep at most `most` rows, so the sample is a larger share of what is
                # left.
                share = max(share, min(len(records) / most, 1))
            records = _through(records, [handler])
    except MethodFailed:
        # The method may need a column that only records outside the sample have, so this is not yet an error.
        source.summary.restore(before)
        return None
    source.summary.share_read = share
    logger.info(f"{source.key}: only a sample of {size:,} records was prepared.")
    return records
