"""Importing MindFormers without its side effects: a log folder, lines on stdout, and its own warnings hook."""

import contextlib
import importlib
import io
import logging
import os
import sys
import tempfile
import warnings
from types import ModuleType

from mindtrain.errors import MindtrainError

_LOG_FOLDER = "LOG_MF_PATH"


def mindformers_module(name: str) -> ModuleType:
    """Return `mindformers.NAME`. If the program has imported MindFormers itself, its logging is left as it is."""
    if "mindformers" not in sys.modules:
        _import_quietly()
    return importlib.import_module(f"mindformers.{name}")


def _import_quietly() -> None:
    chosen = os.environ.get(_LOG_FOLDER)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        os.environ[_LOG_FOLDER] = scratch
        try:
            logs = importlib.import_module("mindformers.tools.logger")
        except ImportError as error:
            raise MindtrainError(f"This needs MindFormers, which cannot be imported: {error}.") from None
        finally:
            del os.environ[_LOG_FOLDER]
            os.environ.update({} if chosen is None else {_LOG_FOLDER: chosen})
    # Every later message would make ./output/log again.
    logger = logging.getLogger(f"{__package__}.mindformers")
    logger.setLevel(logging.WARNING)
    vars(logs).update(own_get_logger=logs.get_logger, get_logger=lambda *_, **__: logger)


def restore_logging() -> None:
    """Restore MindFormers' logger, for a program that goes on to use MindFormers itself, and expects its log."""
    logs = vars(importlib.import_module("mindformers.tools.logger"))
    logs["get_logger"] = logs.pop("own_get_logger", logs["get_logger"])
