"""How the launchers of a job's nodes find each other, on the master port, before MindSpore's scheduler takes it."""

import contextlib
import socket
import sys
import time
from collections.abc import Callable, Iterator

from mindtrain.cluster.job_key import SECRET_VARIABLE
from mindtrain.cluster.links import Link
from mindtrain.cluster.plan import Plan
from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import phase

_TICK_SECONDS = 0.2
_SECONDS_TO_PROVE, _MOST_UNPROVEN_CALLERS, _MOST_WARNINGS = 30, 256, 10
_SAME_JOB = f"Every node needs the same recipe or script, or else the same {SECRET_VARIABLE}."


class Interrupted(MindtrainError):
    """The launcher was asked to stop waiting for the other nodes."""


class Meeting:
    def __init__(self, plan: Plan, resume_since: float | None = None) -> None:
        self.plan = plan
        self.resume_since = resume_since
        """When the job first started, if this is a restart. A node that replaces another learns it here."""
        self.links: dict[int, Link] = {}
        """Node 0 has a link to every other node, and each of those has one to node 0."""
        self._shape = plan.workers, plan.local_workers
        self._deadline = time.monotonic() + plan.cluster_time_out
        self._listener: socket.socket | None = None
        self._callers: dict[Link, str] = {}
        """The connections that have not yet proved themselves, oldest first, with their addresses."""
        self._warned_of: set[str] = set()

    def hold(self, is_interrupted: Callable[[], bool]) -> tuple[str, int]:
        """Wait for every node. Return the address and port for the scheduler."""
        plan, self._is_interrupted = self.plan, is_interrupted
        family, address = self._resolve()
        if plan.node > 0:
            self._call(address)
            return address, plan.master_port
        try:
            self._listener = socket.create_server((address, plan.master_port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise InputError(
                f"--master_addr, --master_port: node 0 cannot listen on {address}:{plan.master_port}: {error.strerror}."
            ) from None
        self._answer(self._listener)
        for link in self.links.values():
            link.send(start=True, resume_since=self.resume_since)
        return address, self._listener.getsockname()[1]

    def release_port(self) -> None:
        for link in self._callers:
            link.close()
        if self._listener:
            self._listener.close()

    def close(self) -> None:
        self.release_port()
        for link in self.links.values():
            link.close()

    def _ticks(self, waiting_for: Callable[[], str]) -> Iterator[None]:
        while time.monotonic() < self._deadline:
            with phase(f"waiting for {(awaited := waiting_for())}"):
                while awaited == waiting_for() and time.monotonic() < self._deadline:
                    if self._is_interrupted():
                        raise Interrupted(f"Stopped while waiting for {awaited}.")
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
        def absent() -> list[str]:
            return [str(node) for node in range(1, self.plan.nodes) if node not in self.links]

        listener.setblocking(False)
        for _ in self._ticks(lambda: f"node(s) {', '.join(absent())}"):
            self._hear_callers()
            self._accept(listener)
            for node, link in list(self.links.items()):
                if next(link.receive(), None) or not link.is_open:  # A node says nothing more until the start.
                    self.links.pop(node).close()
            if not absent():
                return

    def _accept(self, listener: socket.socket) -> None:
        """Make room by dropping the oldest callers, so that silent ones cannot keep a node out. A node calls again."""
        with contextlib.suppress(OSError):
            for _ in range(_MOST_UNPROVEN_CALLERS // 4):
                connection, (address, *_) = listener.accept()
                self._callers[Link(connection, self.plan.key, self._shape, is_caller=False)] = address
        for link in list(self._callers)[:-_MOST_UNPROVEN_CALLERS]:
            link.close()

    def _hear_callers(self) -> None:
        for link, address in list(self._callers.items()):
            greeting = next(link.receive(), None)
            if not greeting and link.is_open and time.monotonic() - link.opened_at < _SECONDS_TO_PROVE:
                continue
            del self._callers[link]
            if greeting and greeting.node in range(1, self.plan.nodes) and link.peers_shape == self._shape:
                if earlier := self.links.get(greeting.node):  # That node may have been lost, and started again.
                    earlier.send(is_replaced=True)
                    earlier.close()
                self.links[greeting.node] = link
                known = (since for since in (self.resume_since, greeting.resume_since) if since is not None)
                self.resume_since = min(known, default=None)
                continue
            link.close()
            if address not in self._warned_of and len(self._warned_of) < _MOST_WARNINGS:
                self._warned_of.add(address)
                advice = f" {_SAME_JOB}" * link.is_refused
                print(f"warning: turned away a caller at {address} that is not of this job.{advice}", file=sys.stderr)

    def _call(self, address: str) -> None:
        """Connect to node 0, and wait for the start."""
        plan, has_greeted = self.plan, False
        place = f"{plan.master_addr}:{plan.master_port}"
        for _ in self._ticks(lambda: f"node 0, at {place}, and the others"):
            if not (self.links and self.links[0].is_open):
                try:
                    connection = socket.create_connection((address, plan.master_port), timeout=5)
                except OSError:
                    continue
                self.links[0], has_greeted = Link(connection, plan.key, self._shape, is_caller=True), False
            link = self.links[0]
            message = next(link.receive(), None)
            if link.peers_shape not in (None, self._shape):
                raise InputError(
                    f"--worker_num, --local_worker_num: {self._shape} here, but {link.peers_shape} on node 0."
                )
            if link.is_refused:
                raise InputError(f"The launcher at {place} is not of the same job as this node. {_SAME_JOB}")
            if message and message.is_replaced:
                raise InputError(f"--node_rank: another launcher of this job has also said that it is {plan.node}.")
            if message and message.start:
                self.resume_since = message.resume_since
                return
            if link.peers_shape and not has_greeted:
                link.send(node=plan.node, resume_since=self.resume_since)
                has_greeted = True
