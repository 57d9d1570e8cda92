"""The child process that keeps the heartbeat's time: `heartbeat_clock.py SPEAKER SECONDS`.

Each line of its input names what the parent is now doing. An empty line says that the parent has printed something.
`HOLD` keeps it silent until `RELEASE`, and is answered on the same socket, so the parent knows that no line is to come.
It is run as a script, so it imports only the standard library.
"""

import contextlib
import os
import select
import sys
import time

MARK = " is still "
HOLD, RELEASE = "\0hold", "\0release"


def _keep_time(speaker: str, seconds: float) -> None:
    parent, doing, unread = os.getppid(), "starting", b""
    began = spoke = time.monotonic()
    holds = 0
    # The pipe may not close when the parent dies, because a process that it forked may hold it open.
    while os.getppid() == parent:
        if select.select([0], [], [], min(0.5, seconds / 4))[0]:
            if not (received := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + received).split(b"\n")
            for line in map(bytes.decode, lines):
                if line == HOLD:
                    holds += 1
                    os.write(0, b"\n")
                elif line == RELEASE:
                    holds, spoke = holds - 1, time.monotonic()
                elif line:
                    doing, began = line, time.monotonic()
                else:
                    spoke = time.monotonic()
        if (now := time.monotonic()) - spoke >= seconds and not holds:
            os.write(1, f"{time.strftime('%F %T')} - {speaker}{MARK}{doing} ({now - began:.0f} s).\n".encode())
            spoke = now


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _keep_time(sys.argv[1], float(sys.argv[2]))
