"""A folder in an OBS bucket: listing, reading and writing its files.

The SDK's resumable `uploadFile` and `downloadFile` are not used. `uploadFile` discards every part when keys expire, and
takes an error inside a 200 for success. `downloadFile` can join ranges from two versions of an object.
"""

import base64
import contextlib
import hashlib
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mindtrain.errors import InputError, MindtrainError
from mindtrain.storage.connection import Connection, FailedAttempt, NotFound

logger = logging.getLogger(__name__)

PART_BYTES = 32 << 20
_MAX_PARTS = 10_000
_THREADS = 4
_UPLOAD_TAG = "mindtrain-upload"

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


class Bucket(Connection):
    """The folder at `address`, to which all file names are relative."""

    def __init__(self, address: str, key: str, patience: float) -> None:
        super().__init__(address, key, patience)
        self._name, _, self._folder = self.address.split("://", 1)[1].partition("/")

    def _object(self, name: str) -> str:
        return f"{self._folder}/{name}" if self._folder else name

    def listing(self, under: str = "") -> dict[str, Stored]:
        """Return the files whose names start with `under`, all of them safe to join to a local folder."""
        found: dict[str, Stored] = {}
        root, marker = self._object(""), None
        while True:
            page = self._request("list files", partial(self._list_page, root + under, marker), "name").body
            for entry in page.contents:
                name = entry.key.removeprefix(root)
                if name and not name.endswith("/"):
                    if {"", ".", ".."} & set(name.split("/")):
                        raise InputError(f"{self.key}: {self.address} holds {name!r}, which is not a path inside it.")
                    found[name] = Stored(entry.size, entry.etag)
            if not page.is_truncated:
                return found
            marker = _next_marker(page)

    def _list_page(self, prefix: str, marker: str | None) -> Any:
        reply = self._client.listObjects(self._name, prefix, marker)
        if reply.status < 300 and (page := reply.body):
            if any(None in (entry.key, entry.size, entry.etag) for entry in page.contents if not _is_folder(entry)):
                raise FailedAttempt("the listing lacks a file's name, size or ETag")
            if page.is_truncated and _next_marker(page) in (None, marker):
                raise FailedAttempt("the listing is truncated, and does not say where it goes on")
        return reply

    def _read(self, name: str, stored: Stored, start: int, stop: int) -> bytes:
        from obs import GetObjectHeader

        is_whole, digests = stop - start == stored.size, {stored.etag.strip('"').lower()}
        may_be_md5 = is_whole and re.fullmatch(r'"?[0-9a-fA-F]{32}"?', stored.etag)

        def send() -> Any:
            wanted = GetObjectHeader(range=f"{start}-{stop - 1}")
            reply = self._client.getObject(self._name, self._object(name), headers=wanted)
            if reply.status >= 300:
                return reply
            with contextlib.closing(reply.body.response) as stream:
                reply.body.buffer = data = stream.read(stop - start)
            if reply.body.etag == stored.etag:
                if reply.status != 206 and not is_whole:
                    raise FailedAttempt("the server ignored the range that was asked for")
                if len(data) != stop - start:
                    raise FailedAttempt("the reply was cut short")
                # Some ETags only look like an MD5, and not all say why, so two reads that agree are accepted too.
                is_checked = may_be_md5 and not reply.body.sseKms
                if is_checked and (digest := hashlib.md5(data, usedforsecurity=False).hexdigest()) not in digests:
                    digests.add(digest)
                    raise FailedAttempt("the data does not match its checksum")
            return reply

        # The SDK garbles an If-Match header, so the version is compared here.
        if (body := self._request(f"read {name}", send, "etag").body).etag != stored.etag:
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

        if (size := path.stat().st_size) <= PART_BYTES:
            self._request(f"write {name}", send, "etag")
            return
        try:
            self._upload_in_parts(path, name, size)
        except NotFound:  # The server has dropped the unfinished upload, as a bucket's lifecycle rule can.
            self._upload_in_parts(path, name, size)

    def _upload_in_parts(self, path: Path, name: str, size: int) -> None:
        from obs import CompleteMultipartUploadRequest, CompletePart

        client, place, action = self._client, (self._name, self._object(name)), f"write {name}"
        part_bytes, tag = max(PART_BYTES, -(-size // _MAX_PARTS)), uuid.uuid4().hex
        initiate = partial(client.initiateMultipartUpload, *place, metadata={_UPLOAD_TAG: tag})
        upload = self._request(action, initiate, "uploadId").body.uploadId

        def send_part(start: int) -> Any:
            number, length = start // part_bytes + 1, min(part_bytes, size - start)
            with path.open("rb") as file:
                digest = _md5(os.pread(file.fileno(), length, start))
            part = {"object": str(path), "isFile": True, "partSize": length, "offset": start, "md5": digest}
            sent = self._request(action, lambda: client.uploadPart(*place, number, upload, **part), "etag")
            return CompletePart(number, sent.body.etag)

        try:
            parts = CompleteMultipartUploadRequest(in_parallel(send_part, range(0, size, part_bytes)))
            try:
                self._request(action, lambda: client.completeMultipartUpload(*place, upload, parts), "etag")
            except NotFound:
                # An earlier try may have succeeded and lost its reply. The tag tells this upload from an older object
                # of the same size. The ETag cannot, because servers compute it in different ways.
                found = self._request(action, lambda: client.getObjectMetadata(*place), "etag")
                if (dict(found.header).get(_UPLOAD_TAG), found.body.contentLength) != (tag, size):
                    raise
        except BaseException:
            self._abort(name, upload)
            raise

    def _abort(self, name: str, upload: str) -> None:
        """Discard the parts, which would be billed. This is tried even when the run is ending, so it never waits."""
        abort = partial(self._client.abortMultipartUpload, self._name, self._object(name), upload)
        for _ in range(2):
            try:
                if self._attempt(abort).status == 204:
                    return
            except FailedAttempt as failure:
                if failure.status == 404:
                    return
        logger.warning(f"Parts of {name} may be left in {self.address}. OBS bills them as fragments until deleted.")

    def copy_small(self, name: str, to: str) -> None:
        places = (self._name, self._object(name), self._name, self._object(to))
        self._request(f"copy {name}", lambda: self._client.copyObject(*places), "etag")

    def delete(self, name: str) -> None:
        with contextlib.suppress(NotFound):  # An earlier try may have succeeded and lost its reply.
            self._request(f"delete {name}", lambda: self._client.deleteObject(self._name, self._object(name)))


def _is_folder(entry: Any) -> bool:
    return (entry.key or "").endswith("/")


def _next_marker(page: Any) -> str | None:
    return page.next_marker or (page.contents[-1].key if page.contents else None)


def _md5(data: bytes) -> str:
    """Return the checksum that the server compares with the data that it receives."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
