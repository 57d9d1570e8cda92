"""The server that does the work of all of a job's virtual cards, in one thread."""

import contextlib
import json
import mmap
import os
import selectors
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TextIO

from threadpoolctl import threadpool_limits

from mindtrain.rehearsal.card.device import CardError
from mindtrain.rehearsal.card.scheduler import Scheduler
from mindtrain.rehearsal.card.streams import Batch, Card

_FRAME_SIZES = struct.Struct("QQ")
_TASKS_PER_TURN = 32
# A host that polls a stream never says that it is waiting, so delayed tasks run after all ranks are silent this long.
_POLLING_SECONDS = 1.0
# While one of a rank's threads waits, another may be about to launch the work that ends the wait.
_DEADLOCK_SECONDS = 10.0


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    pid: int
    inbox: bytearray = field(default_factory=bytearray)
    card: Card | None = None


class Server:
    """The server's socket and the cards' memory have no file names, so a killed process leaves nothing behind.

    Both are reached through /proc, where Linux opens a process's files only to the user who owns it.
    """

    def __init__(self, chip: str, scheduler: Scheduler, errors: TextIO) -> None:
        self.chip, self.scheduler, self.errors = chip, scheduler, errors
        self.has_failed = False
        """Whether the latest ranks to be started met a failure."""
        self._clients: list[_Client] = []
        self._listener = socket.socket(socket.AF_UNIX)
        with tempfile.TemporaryDirectory() as folder:
            held_folder = os.open(folder, os.O_PATH)  # A socket's path must be short, and TMPDIR may not be.
            self._listener.bind(f"/proc/self/fd/{held_folder}/socket")
            os.chmod(f"{folder}/socket", 0o600)
            self._socket_file = os.open(f"{folder}/socket", os.O_PATH)
            os.close(held_folder)
        self.address = f"/proc/{os.getpid()}/fd/{self._socket_file}"
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def close(self) -> None:
        """Stop serving. A rank that is still connected exits when its connection closes."""
        for client in self._clients[:]:
            self._disconnect(client)
        self._selector.close()
        self._listener.close()
        os.close(self._socket_file)

    def serve(self, goes_on: Callable[[], bool]) -> None:
        last_news = last_work = time.monotonic()
        is_busy = False
        # A product's last bits depend on how many threads share it, and launchers differ in how many they allow.
        with threadpool_limits(1, "blas"):
            while goes_on():
                for key, _ in self._selector.select(0 if is_busy else 0.05):
                    self._receive(key.data) if key.data else self._accept()
                    last_news = time.monotonic()
                try:
                    if is_busy := self._work(is_overdue=time.monotonic() - last_news > _POLLING_SECONDS):
                        last_work = time.monotonic()
                    else:
                        self._look_for_hang(time.monotonic() - max(last_news, last_work))
                except CardError as error:
                    self._fail(str(error))

    def _work(self, is_overdue: bool) -> bool:
        for done in range(_TASKS_PER_TURN):
            if (self.scheduler.delays_work and not is_overdue) or not self.scheduler.run_one():
                return done > 0
            for client in self._clients:
                if client.card and client.card.waits and client.card.end_waits():
                    _wake(client)
        return True

    def _look_for_hang(self, idle_seconds: float) -> None:
        if idle_seconds > _DEADLOCK_SECONDS and self.scheduler.has_work:
            # A rank that is blocked outside its card looks just like a slow one, so it is given HCCL's own timeout.
            limit = os.environ.get("HCCL_EXEC_TIMEOUT", "")
            if self.scheduler.is_deadlocked or (limit.isdecimal() and 0 < int(limit) < idle_seconds):
                raise CardError(self.scheduler.account_of_hang())

    def _fail(self, message: str) -> None:
        print(f"error: {message}", file=self.errors, flush=True)
        self.has_failed = True
        for client in self._clients:
            if client.card:
                client.card.fail(message)
                _wake(client)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            connection.close()
            return
        self._clients.append(client := _Client(connection, pid))
        self._selector.register(connection, selectors.EVENT_READ, client)

    def _disconnect(self, client: _Client) -> None:
        self._selector.unregister(client.connection)
        client.connection.close()
        self._clients.remove(client)
        if client.card:
            self.scheduler.remove(client.card)

    def _receive(self, client: _Client) -> None:
        inbox = client.inbox
        try:
            received = client.connection.recv(1 << 20)
            inbox += received
            while len(inbox) >= _FRAME_SIZES.size:
                text_size, data_size = _FRAME_SIZES.unpack_from(inbox)
                text_end = _FRAME_SIZES.size + text_size
                if len(inbox) < text_end + data_size:
                    break
                kind, *items = json.loads(inbox[_FRAME_SIZES.size : text_end])
                self._handle(client, kind, items, bytes(inbox[text_end : text_end + data_size]))
                del inbox[: text_end + data_size]
        except (ConnectionError, FileNotFoundError, ProcessLookupError):
            received = b""  # The rank was killed, perhaps before its memory could be opened.
        if not received:
            self._disconnect(client)

    def _handle(self, client: _Client, kind: str, items: list[Any], data: bytes) -> None:
        if (card := client.card) is None:
            memory_file, base, rank = items
            with open(f"/proc/{client.pid}/fd/{memory_file}", "r+b") as file:
                client.card = Card(rank, self.chip, mmap.mmap(file.fileno(), 0), base)
            self.has_failed = any(other.has_failed for other in self.scheduler.cards)
            self.scheduler.cards.append(client.card)
        elif kind == "task":
            self.scheduler.add(card, items[0], items[1], items[2:], data)
        elif kind == "batch":
            card.batches[items[0]].append(Batch(items[1], items[2], data))
        elif kind == "saturation":
            card.device.saturation_is_requested = items[0]
        elif kind == "wait" and not card.has_failed:
            card.waits.append((items[0], items[1]))
            if card.end_waits():
                _wake(client)


def _wake(client: _Client) -> None:
    with contextlib.suppress(OSError):  # A rank that has ended is noticed when its socket is next read.
        client.connection.send(b".", socket.MSG_DONTWAIT)
