"""The keys that sign requests to OBS, from the environment or from a file that is renewed while the job runs.

No message shows a value. That includes the file's path, since its variable may have been given the keys by mistake.
"""

import io
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mindtrain.errors import InputError

FILE_VARIABLE = "OBS_CREDENTIALS_FILE"
THE_FILE = f"the file that {FILE_VARIABLE} names"
_VARIABLES = ("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN")
_IAM_FIELDS = ("access", "secret", "securitytoken")
_REWRITE_SECONDS = 3


@dataclass(frozen=True, repr=False)
class Credentials:
    access_key: str
    secret_key: str
    token: str | None


def credentials_file() -> Path | None:
    name = os.environ.get(FILE_VARIABLE, "").strip()
    return Path(name).expanduser().absolute() if name else None


def unset_variables() -> list[str]:
    return [] if credentials_file() else [name for name in _VARIABLES[:2] if not os.environ.get(name)]


def first_credentials(patience: float) -> Credentials:
    """Return the keys to start with. A file gets a moment to become readable, as it may be in mid-rewrite."""
    if not (path := credentials_file()):
        return _checked(os.environ, _VARIABLES, "the environment")
    deadline = time.monotonic() + min(patience, _REWRITE_SECONDS)
    while True:
        try:
            return read_credentials(path)
        except InputError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


def read_credentials(path: Path) -> Credentials:
    """Read NAME=value lines, or the JSON in which IAM returns temporary keys."""
    from dotenv import dotenv_values

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {THE_FILE}: {error.strerror}.") from None
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.lstrip().startswith("{"):
        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        if not values.keys() & set(_VARIABLES):
            raise InputError(
                f"{THE_FILE} holds no keys. Write the lines {_VARIABLES[0]}=... and {_VARIABLES[1]}=..., "
                "or the JSON in which IAM returns temporary keys."
            )
        return _checked(values, _VARIABLES, THE_FILE)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{THE_FILE} is not valid JSON at line {error.lineno}, column {error.colno}.") from None
    fields = document["credential"] if isinstance(document.get("credential"), dict) else document
    return _checked(fields, _VARIABLES if _VARIABLES[0] in fields else _IAM_FIELDS, THE_FILE)


def _checked(values: Mapping[str, object], names: tuple[str, str, str], place: str) -> Credentials:
    access_key, secret_key, token = found = [str(values.get(name) or "").strip() for name in names]
    if missing := [name for name, value in zip(names[:2], found) if not value]:
        raise InputError(f"{place} has no value for {' or '.join(map(repr, missing))}.")
    for name, value in zip(names, found):
        # The HTTP library's own complaint about such a header would quote it.
        if not re.fullmatch(r"[ -~]*", value):
            raise InputError(f"'{name}' in {place} has a line break, or a character that is not ASCII.")
    return Credentials(access_key, secret_key, token or None)
