"""Trains on two nodes of this host while a third caller keeps sending the master port forged and malformed messages.

    python benchmarks/strangers.py

The caller goes on after MindSpore's scheduler has taken the port over. The job's end is compared with an undisturbed
run's, bit for bit.
"""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from faulty_jobs import compare, finish, free_port, launcher, recipe, start

_GREETING = b'{"node": 1}\n'
_ENDING = json.dumps({"ending": {"code": 2, "message": "\x1b]0;forged\x07", "at": 0}}).encode() + b"\n"
MESSAGES = (_GREETING, _GREETING + _ENDING, b"[" * 100_000 + b"\n")


def pester(port: int) -> int:
    """Send each message on a connection of its own. Return how many were answered."""
    calls = 0
    for message in MESSAGES:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1) as connection:
            calls += 1
            connection.sendall(message)
            time.sleep(0.3)
    time.sleep(0.2)
    return calls


def train_among_strangers(scratch: Path) -> dict:
    port, flags, calls = free_port(), recipe("shard", False, {"num_samples": 48}), 0

    def node(number: int) -> subprocess.Popen:
        options = "--local_worker_num=1", f"--node_rank={number}", f"--master_port={port}"
        return start([*launcher(2, *options), *flags], scratch / str(number))

    nodes = [node(0)]
    while any(each.poll() is None for each in nodes):
        calls += pester(port)
        if len(nodes) == 1 and calls >= len(MESSAGES):  # The stranger has had its chance to pass for node 1.
            nodes.append(node(1))
    printed = "".join(finish(each, scratch / str(number)) for number, each in enumerate(nodes))
    finish(start([*launcher(2), *flags], scratch / "undisturbed"), scratch / "undisturbed")
    return {"calls": calls, "was_heard": "forged" in printed, **compare(scratch / "0", scratch / "undisturbed")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        result = train_among_strangers(Path(name))
    print(json.dumps(result))
    sys.exit(result["was_heard"] or not (result["same_metrics"] and result["same_state"]))
