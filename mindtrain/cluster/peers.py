"""Coordinating the launchers of a job's nodes, so that they start each attempt together and agree on its result.

They connect on the master port before MindSpore's scheduler takes it, and keep those connections open. Each message is
a line of JSON, and its text is only ever printed.
"""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from mindtrain.cluster.plan import Ending, Plan
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import phase

_TICK_SECONDS = 0.2
_GRACE_SECONDS = 1.0
"""How long node 0 waits, after the first report of a failure, in case another node reports an earlier one."""
_MAX_MESSAGE_BYTES = 1 << 20


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.unread, self.is_open = connection, b"", True
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 9)):
            if hasattr(socket, name):  # Keep-alive finds a node that lost power, which closes no connection.
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            self.connection.settimeout(10)
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Return all the messages that have arrived, merged into one mapping."""
        message: dict[str, Any] = {}
        try:
            self.connection.setblocking(False)
            received = self.connection.recv(_MAX_MESSAGE_BYTES)
            *lines, self.unread = (self.unread + received).split(b"\n")
            self.is_open = bool(received) and len(self.unread) < _MAX_MESSAGE_BYTES
            for line in lines:
                message |= json.loads(line)
        except BlockingIOError:
            pass
        except (OSError, ValueError, TypeError):
            self.is_open = False
        return message


class Peers:
    def __init__(self, plan: Plan, is_interrupted: Callable[[], bool]) -> None:
        self.plan, self._is_interrupted = plan, is_interrupted
        self.is_stopping = False
        """Whether any node has been told to stop, so that none restarts."""
        self._shape = [plan.workers, plan.local_workers]
        self._links: dict[int, _Link] = {}
        self._endings: dict[int, Ending] = {}
        self._failed_at: float | None = None

    def meet(self) -> tuple[str, int]:
        """Wait for every node. Return the address and port for the scheduler."""
        plan = self.plan
        self._deadline = time.monotonic() + plan.cluster_time_out
        family, address = self._resolve()
        if plan.node > 0:
            self._call(address)
            return address, plan.master_port
        try:
            listener = socket.create_server((address, plan.master_port), family=family, backlog=plan.nodes)
        except OSError as error:
            raise InputError(
                f"--master_addr, --master_port: node 0 cannot listen on {address}:{plan.master_port}: {error.strerror}."
            ) from None
        with listener:
            port = listener.getsockname()[1]
            self._answer(listener)
        for link in self._links.values():
            link.send(start=True)
        return address, port

    def _ticks(self, waiting_for: Callable[[], str]) -> Iterator[None]:
        while time.monotonic() < self._deadline:
            with phase(f"waiting for {(awaited := waiting_for())}"):
                while awaited == waiting_for() and time.monotonic() < self._deadline:
                    if self._is_interrupted():
                        raise MindtrainError(f"Stopped while waiting for {awaited}.")
                    yield
                    time.sleep(_TICK_SECONDS)
        raise MindtrainError(f"--cluster_time_out: gave up waiting for {waiting_for()}.")

    def _resolve(self) -> tuple[socket.AddressFamily, str]:
        """Look up the master's address, with retries.

        A new node's name takes a while to appear, and msrun would try only once.
        """
        name = self.plan.master_addr.strip("[]")
        for _ in self._ticks(lambda: f"the name {name} to resolve"):
            with contextlib.suppress(socket.gaierror):
                family, *_, place = min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))  # This prefers IPv4.
                break
        return family, str(place[0])

    def _answer(self, listener: socket.socket) -> None:
        def absent() -> str:
            return f"node(s) {', '.join(str(node) for node in range(1, self.plan.nodes) if node not in self._links)}"

        listener.setblocking(False)
        callers: list[_Link] = []
        for _ in self._ticks(absent):
            with contextlib.suppress(OSError):
                while True:
                    callers.append(_Link(listener.accept()[0]))
                    callers[-1].send(shape=self._shape)
            for link in callers:
                if (node := link.receive().get("node", 0)) in range(1, self.plan.nodes):
                    self._links[node] = link
            callers = [link for link in callers if link.is_open]
            self._links = {node: link for node, link in self._links.items() if link.is_open}
            if len(self._links) == self.plan.nodes - 1:
                return

    def _call(self, address: str) -> None:
        """Connect to node 0, and wait for the start.

        Node 0 sends first, so nothing is sent to a scheduler that still holds the port.
        """
        plan, link = self.plan, None
        for _ in self._ticks(lambda: f"node 0, at {plan.master_addr}:{plan.master_port}, and the others"):
            if link is None or not link.is_open:
                try:
                    link = _Link(socket.create_connection((address, plan.master_port), timeout=5))
                except OSError:
                    continue
            message = link.receive()
            if message.get("shape", self._shape) != self._shape:
                raise InputError(
                    f"--worker_num, --local_worker_num: {self._shape} here, but {message['shape']} on node 0."
                )
            if "shape" in message:
                link.send(node=plan.node)
            if "start" in message:
                self._links[0], self.is_stopping = link, "stop" in message
                return

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            for link in self._links.values():
                link.send(stop=True)

    def job_ending(self, own: Ending | None) -> Ending | None:
        """Return how the whole job ended, or None if that is not yet known.

        `own` is how this node's workers ended, if they have.
        """
        node = self.plan.node
        if own and node not in self._endings:
            self._endings[node] = own
            if node > 0:
                self._links[0].send(ending=asdict(own))
        for other, link in self._links.items():
            message = link.receive()
            if "stop" in message:
                self.stop()
            if "ending" in message:
                self._endings[other] = Ending(**message["ending"])
            elif not link.is_open:
                # The time is set back, because this node's workers notice the loss, and fail, a moment before the
                # launcher does.
                lost = Ending(1, f"Node {other} is gone: its launcher no longer answers.", time.time() - 1)
                self._endings.setdefault(other, lost)
        if node > 0:
            return self._endings.get(0)
        failures = [ending for ending in self._endings.values() if ending.code]
        if failures and self._failed_at is None:
            self._failed_at = time.monotonic()
        is_grace_over = self._failed_at is not None and time.monotonic() - self._failed_at > _GRACE_SECONDS
        if not is_grace_over and len(self._endings) < self.plan.nodes:
            return None
        ending = min(failures, key=lambda failure: failure.at, default=Ending(0))
        for link in self._links.values():
            link.send(ending=asdict(ending))
        return ending

    def close(self) -> None:
        for link in self._links.values():
            link.connection.close()
