"""Opening text files as editors save them: in Unicode or a named encoding, gzipped or not, with any line ending."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

from mindtrain.errors import InputError

ZIP = b"PK\x03\x04"
GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    ZIP: "is a zip archive or a workbook, where text is expected. Unpack it, or save it as text",
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as .xlsx with no password, or as text",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Decompress it",
    b"\xfd7zXZ": "is compressed with xz. Decompress it",
}
_FROM_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_BYTES_PER_READ = 2**20


class TextOptions(Protocol):
    @property
    def prefix(self) -> str: ...

    @property
    def encoding(self) -> str | None: ...


class TextFile:
    """An open text file. Every line ending is read as a newline, and a byte that is not text is refused by its line."""

    def __init__(self, path: Path, file: IO[str], complaint: str) -> None:
        self.path, self._file, self._complaint = path, file, complaint
        self.line = 1
        """The line that the next character is on."""

    def read(self, most: int) -> str:
        return self._checked(self._file.read(most))

    def readline(self, most: int) -> str:
        return self._checked(self._file.readline(most))

    def _checked(self, text: str) -> str:
        if not _is_text(text) and (bad := _UNDECODED.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            nul = "it has a NUL character, so it is damaged or is not text"
            raise InputError(f"{self.path}, line {line}: {self._complaint if ord(bad[0]) else nul}.")
        self.line += text.count("\n")
        return text


def _is_text(text: str) -> bool:
    """Whether the text has no NUL and no undecoded byte. Encoding it shows that several times faster than a search."""
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


@contextmanager
def open_text(path: Path, options: TextOptions | None = None) -> Iterator[TextFile]:
    """Open `path`, through gzip if need be. Whatever goes wrong while reading it is an InputError."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(GZIP):
                stream = stack.enter_context(gzip.open(stream))
            start = stream.peek(8)[:8]
            for magic, advice in _NOT_TEXT.items():
                if start.startswith(magic):
                    raise InputError(f"{path} {advice}.")
            encoding, complaint = _encoding(path, stream, json.detect_encoding(start), options)
            try:
                yield TextFile(path, io.TextIOWrapper(stream, encoding, errors="surrogateescape"), complaint)
            except UnicodeError:
                raise InputError(f"{path}: {complaint}.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged or incomplete gzip file.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def _encoding(path: Path, stream: IO[bytes], detected: str, options: TextOptions | None) -> tuple[str, str]:
    """Return the codec to read with, and the error message for bytes that it cannot decode.

    `detected` is the result of `json.detect_encoding`. A byte-order mark wins over the recipe's `encoding` key.
    """
    if options is None or detected in _FROM_A_MARK:
        if detected == "utf-8":
            return detected, "it is not UTF-8 or UTF-16 text. Save the file as UTF-8"
        return detected, f"it starts as {detected[:6].rstrip('-').upper()} text, but is damaged. Save it as UTF-8"
    key = f"{options.prefix}encoding"
    if not options.encoding:
        example = f"{key} gbk" if key.startswith("--") else f"{key}: gbk"
        return detected, (
            f"it is not UTF-8 or UTF-16 text. Name its encoding, as in `{example}` for a file from Chinese Windows, "
            "or save it as UTF-8"
        )
    named = codecs.lookup(options.encoding).name
    if not named.startswith("utf-8") and _is_utf8_beyond_ascii(stream):
        raise InputError(
            f"{key}: it is {options.encoding}, but {path} is valid UTF-8, which that would garble. "
            f"Leave the key out, once any file that really is {options.encoding} has been saved as UTF-8."
        )
    complaint = f"it is not {options.encoding} text, as {key} says. Name the right encoding, or save it as UTF-8"
    return detected if detected.startswith(named) else named, complaint


def _is_utf8_beyond_ascii(stream: IO[bytes]) -> bool:
    """Whether the stream is valid UTF-8 and not just ASCII, which shows that another named encoding is a mistake.

    GBK and the Western code pages decode most UTF-8 without an error, but their own text is rarely valid UTF-8.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        return any(not decoder.decode(block).isascii() for block in iter(lambda: stream.read(_BYTES_PER_READ), b""))
    except UnicodeDecodeError:
        return False
    finally:
        stream.seek(0)
