"""A folder in an OBS bucket, reached through Huawei's SDK. This is the only module that calls the SDK.

The SDK needs care: it returns most failures instead of raising them, checks no certificate by default, and looks for
keys in a metadata service if it is given a security policy.
"""

import base64
import contextlib
import hashlib
import logging
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mindtrain.errors import InputError, MindtrainError

logger = logging.getLogger(__name__)

PART_BYTES = 32 << 20
_MAX_PARTS = 10_000
_THREADS = 4
_KEYS = ("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY")
_TRANSIENT_CODES = ("BadDigest", "RequestTimeout", "IncompleteBody")

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stored(NamedTuple):
    size: int
    etag: str


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _connect(key: str) -> Any:
    settings = os.environ
    endpoint = settings.get("OBS_ENDPOINT") or settings.get("S3_ENDPOINT")
    if missing := ["OBS_ENDPOINT"] * (not endpoint) + [name for name in _KEYS if not settings.get(name)]:
        raise InputError(f"{key}: to reach OBS, set {' and '.join(missing)} in the environment.")
    try:
        from obs import ObsClient
    except ImportError:
        raise InputError(f"{key}: OBS needs the `obs` extra, which is the package esdk-obs-python.") from None
    client = ObsClient(
        access_key_id=settings[_KEYS[0]].strip(),
        secret_access_key=settings[_KEYS[1]].strip(),
        security_token=settings.get("OBS_SECURITY_TOKEN", "").strip() or None,
        server=str(endpoint).rstrip("/"),
        is_secure=bool(settings.get("OBS_ENDPOINT")) or settings.get("S3_USE_HTTPS") != "0",
        path_style=settings.get("OBS_PATH_STYLE") == "1",
        ssl_verify=True,
        max_retry_count=0,
        timeout=30,
    )
    # Even with ssl_verify, the SDK's own context trusts no authority and ignores the host's name.
    client.context = ssl.create_default_context()
    return client


class Bucket:
    """The folder at `address`, to which all file names are relative. `key` is the recipe key that gave the address.

    A transient failure is retried for `patience` seconds. A request that the server refuses raises an InputError at
    once.
    """

    def __init__(self, address: str, key: str, patience: float) -> None:
        self.address, self.key, self.patience = address.rstrip("/"), key, patience
        self._name, _, self._folder = self.address.split("://", 1)[1].partition("/")
        self._client, self.closed = _connect(key), threading.Event()
        """Setting `closed` ends every transfer, so that a failed run does not linger."""
        self._warned_at = float("-inf")

    def _object(self, name: str) -> str:
        return f"{self._folder}/{name}" if self._folder else name

    def _request(self, action: str, send: Callable[[], Any]) -> Any:
        deadline, pause = time.monotonic() + self.patience, 0.2
        while not self.closed.is_set():
            try:
                response = send()
            except ssl.SSLCertVerificationError as error:
                raise InputError(
                    f"{self.key}: the OBS server's certificate is not trusted: {error.verify_message}. "
                    "Name a private authority's certificate in SSL_CERT_FILE."
                ) from None
            except FileNotFoundError:
                raise
            except Exception as error:  # The SDK raises bare Exceptions.
                reason = f"{type(error).__name__}: {error}"
            else:
                if response.status < 300:
                    return response.body
                # The server's message is left out, because it can quote the signed request, including the token.
                reason = f"{response.status} {response.errorCode or response.reason}"
                if (
                    response.status < 500
                    and response.status not in (408, 429)
                    and response.errorCode not in _TRANSIENT_CODES
                ):
                    raise InputError(f"{self.key}: OBS refused to {action} in {self.address}: {reason}.")
            problem = f"{self.key}: cannot {action} in {self.address}: {reason}."
            if time.monotonic() + pause > deadline:
                raise MindtrainError(problem)
            if time.monotonic() - self._warned_at > 60:
                self._warned_at = time.monotonic()
                logger.warning(f"{problem} Trying again.")
            self.closed.wait(pause)
            pause = min(2 * pause, 10, self.patience / 4)
        raise MindtrainError(f"{self.key}: the run ended before it could {action} in {self.address}.")

    def listing(self, under: str = "") -> dict[str, Stored]:
        """Return the files whose names start with `under`, all of them safe to join to a local folder."""
        found: dict[str, Stored] = {}
        root, marker = self._object(""), None
        while True:
            page = self._request("list files", lambda m=marker: self._client.listObjects(self._name, root + under, m))  # type: ignore[misc]
            for entry in page.contents:
                name = entry.key.removeprefix(root)
                if name and not name.endswith("/"):
                    if {"", ".", ".."} & set(name.split("/")):
                        raise InputError(f"{self.key}: {self.address} holds {name!r}, which is not a path inside it.")
                    found[name] = Stored(entry.size, entry.etag)
            if not (page.is_truncated and page.contents):
                return found
            marker = page.next_marker or page.contents[-1].key

    def _read(self, name: str, stored: Stored, start: int, stop: int) -> bytes:
        from obs import GetObjectHeader

        def send() -> Any:
            wanted = GetObjectHeader(range=f"{start}-{stop - 1}")
            response = self._client.getObject(self._name, self._object(name), headers=wanted)
            if response.status < 300:
                with contextlib.closing(response.body.response) as stream:
                    response.body.buffer = stream.read(stop - start)
                if len(response.body.buffer) != stop - start and response.body.etag == stored.etag:
                    raise ConnectionError("the answer was cut short")
            return response

        # The SDK garbles an If-Match header, so the version is compared here.
        if (body := self._request(f"read {name}", send)).etag != stored.etag:
            raise MindtrainError(f"{self.key}: {name} changed in {self.address} while it was being read.")
        return body.buffer

    def download(self, name: str, stored: Stored, path: Path) -> None:
        """Download a file atomically, so that an interruption never leaves a part of it at `path`."""
        draft = path.with_name(f".{path.name}.draft")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:

                def copy(start: int) -> None:
                    data = memoryview(self._read(name, stored, start, min(start + PART_BYTES, stored.size)))
                    while data:
                        written = os.pwrite(file.fileno(), data, start)
                        data, start = data[written:], start + written

                in_parallel(copy, range(0, stored.size, PART_BYTES))
            draft.replace(path)
        except OSError as error:
            raise MindtrainError(f"{self.key}: cannot write {path}: {error.strerror}.") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def read_small(self, name: str, stored: Stored) -> bytes:
        return self._read(name, stored, 0, stored.size) if stored.size else b""

    def upload(self, path: Path, name: str) -> None:
        """Upload a file. One that is still growing, such as a log, is sent as far as it had been written."""
        from obs import PutObjectHeader

        def send() -> Any:
            with path.open("rb") as file:
                data = file.read()
            headers = PutObjectHeader(md5=_md5(data), contentLength=len(data))
            return self._client.putFile(self._name, self._object(name), str(path), headers=headers)

        if (size := path.stat().st_size) > PART_BYTES:
            self._upload_in_parts(path, name, size)
        else:
            self._request(f"write {name}", send)

    def _upload_in_parts(self, path: Path, name: str, size: int) -> None:
        from obs import CompleteMultipartUploadRequest, CompletePart

        client, place, action = self._client, (self._name, self._object(name)), f"write {name}"
        part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))
        upload = self._request(action, lambda: client.initiateMultipartUpload(*place)).uploadId

        def send_part(start: int) -> Any:
            number, length = start // part_bytes + 1, min(part_bytes, size - start)
            with path.open("rb") as file:
                digest = _md5(os.pread(file.fileno(), length, start))
            part = {"object": str(path), "isFile": True, "partSize": length, "offset": start, "md5": digest}
            sent = self._request(action, lambda: client.uploadPart(*place, number, upload, **part))
            return CompletePart(number, sent.etag)

        try:
            parts = CompleteMultipartUploadRequest(in_parallel(send_part, range(0, size, part_bytes)))
            self._request(action, lambda: client.completeMultipartUpload(*place, upload, parts))
        except BaseException:
            with contextlib.suppress(Exception):  # The parts of an unfinished upload would be billed.
                client.abortMultipartUpload(*place, upload)
            raise

    def copy_small(self, name: str, to: str) -> None:
        places = (self._name, self._object(name), self._name, self._object(to))
        self._request(f"copy {name}", lambda: self._client.copyObject(*places))

    def delete(self, name: str) -> None:
        self._request(f"delete {name}", lambda: self._client.deleteObject(self._name, self._object(name)))


def _md5(data: bytes) -> str:
    """Return the checksum that the server compares with the data that it receives."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
