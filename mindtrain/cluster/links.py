"""A connection between node 0's launcher and another's, on which only a holder of the job's key is heard.

Each end first sends a line with a random challenge, and the two challenges give the connection a key of its own. Every
later line is a message in JSON, signed with that key and numbered, so none can be forged, replayed or reflected. A line
is parsed only once its signature has been checked. Nothing is encrypted.
"""

import hmac
import re
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from mindtrain.cluster.hangs import Hang, Status
from mindtrain.cluster.plan import Ending

MAX_MESSAGE_BYTES = 1 << 20
_MAX_BYTES_OF_A_STRANGER = 1 << 10
_HELLO = re.compile(rb"mindtrain (\d{1,9}) (\d{1,9}) [0-9a-f]{32}")
_REFUSAL = b"refused"


class Message(BaseModel):
    node: int = 0
    """A caller's first message says which node it is."""
    start: bool = False
    resume_since: float | None = None
    """With `node` and with `start`, if the job has run before, when it first started."""
    stop: bool = False
    is_replaced: bool = False
    statuses: list[Status] | None = None
    hang: Hang | None = None
    ending: Ending | None = None


class Link:
    """Node 0's end sends first, so a caller sends nothing to a scheduler that still holds the port."""

    def __init__(self, connection: socket.socket, job_key: bytes, shape: tuple[int, int], is_caller: bool) -> None:
        self.connection, self.opened_at, self.is_open = connection, time.monotonic(), True
        self.peers_shape: tuple[int, int] | None = None
        """The other end's numbers of workers in the job and on a node. Once they are known, messages can be sent."""
        self.is_proven = False
        self.is_refused = False
        """Whether one end has found that the other has a different key."""
        self._key, self._is_caller, self._unread = job_key, is_caller, b""
        self._hello = b"mindtrain %d %d %s" % (*shape, secrets.token_hex(16).encode())
        self._sent = self._received = 0
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # Keep-alive finds a node that lost power, which closes no connection. Linux sends no probe while a message is
        # unanswered, so the last option sets the same limit for that.
        options = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 27, "TCP_USER_TIMEOUT": 300_000}
        for name, value in options.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if not is_caller:
            self._send_line(self._hello)

    def send(self, **fields: Any) -> None:
        body = Message(**fields).model_dump_json(exclude_defaults=True).encode()
        self._send_line(b"%s %s" % (self._signature(self._is_caller, self._sent, body), body))
        self._sent += 1

    def receive(self) -> Iterator[Message]:
        """Yield the messages that have arrived. Any that the caller does not take are kept for the next call."""
        while (line := self._next_line()) is not None:
            if self.peers_shape is None:
                self._take_hello(line)
            elif message := self._verified(line):
                yield message

    def close(self) -> None:
        self.is_open, self._unread = False, b""
        self.connection.close()

    def _signature(self, is_from_caller: bool, number: int, body: bytes) -> bytes:
        return hmac.digest(self._key, b"%d %d %s" % (is_from_caller, number, body), "sha256").hex().encode()

    def _send_line(self, line: bytes) -> None:
        try:
            self.connection.settimeout(10)
            self.connection.sendall(line + b"\n")
        except TimeoutError:
            self.close()
        except OSError:
            pass  # The other end has gone, but its last messages may still be here to read.

    def _next_line(self) -> bytes | None:
        limit = MAX_MESSAGE_BYTES if self.is_proven else _MAX_BYTES_OF_A_STRANGER
        while self.is_open and b"\n" not in self._unread:
            try:
                self.connection.setblocking(False)
                received = self.connection.recv(limit - len(self._unread)) if len(self._unread) < limit else b""
            except BlockingIOError:
                return None
            except OSError:
                received = b""
            self._unread += received
            if not received:
                self.close()
        line, _, self._unread = self._unread.partition(b"\n")
        return line if self.is_open else None

    def _take_hello(self, line: bytes) -> None:
        if not (hello := _HELLO.fullmatch(line)):
            self.close()
            return
        self.peers_shape = int(hello[1]), int(hello[2])
        self._key = hmac.digest(self._key, line + self._hello if self._is_caller else self._hello + line, "sha256")
        if self._is_caller:
            self._send_line(self._hello)

    def _verified(self, line: bytes) -> Message | None:
        signature, _, body = line.partition(b" ")
        if hmac.compare_digest(signature, self._signature(not self._is_caller, self._received, body)):
            self._received += 1
            try:
                message = Message.model_validate_json(body)
            except ValidationError:
                pass
            else:
                self.is_proven = True
                return message
        elif not self.is_proven:
            self.is_refused = True
            self._send_line(_REFUSAL)
        self.close()
        return None
