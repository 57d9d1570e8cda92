"""The script that msrun starts in place of each worker and of the scheduler.

Its command line is `supervisor.py FOLDER LAUNCHER_PID NODE`. The real command comes in a variable, because it may hold
a secret, and msrun logs the command lines that it starts.

msrun does not say which worker failed first, or how, and it leaves them all running if it is killed. A supervisor runs
the real command, records its process id and exit code in FOLDER, and kills it if the launcher disappears. It is run by
whichever `python` msrun finds, so it imports only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

SCHEDULER = "scheduler"
COMMAND_VARIABLE = "MINDTRAIN_COMMAND"


def _record(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        status = Path(f"/proc/{pid}/stat")
        return not Path("/proc/self").exists() or status.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _end_with(launcher: int) -> None:
    while _is_running(launcher):
        time.sleep(0.25)
    os.killpg(0, signal.SIGKILL)  # This process group is a worker and its helpers, or the scheduler and msrun.


def main(folder: str, launcher: str, node: str) -> int:
    name = SCHEDULER if os.environ.get("MS_ROLE") == "MS_SCHED" else os.environ["RANK_ID"]
    if name == SCHEDULER and int(node) > 0:
        return 0  # msrun starts a scheduler on every node that has the master's address, as all nodes on one host do.
    child = subprocess.Popen(json.loads(os.environ.pop(COMMAND_VARIABLE)))
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    _record(Path(folder, f".{name}.started"), f"{os.getpid()} {child.pid}")
    threading.Thread(target=_end_with, args=(int(launcher),), daemon=True).start()
    child.wait()
    _record(Path(folder, f".{name}.ended"), f"{child.returncode} {time.time()}")
    return int(child.returncode != 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
