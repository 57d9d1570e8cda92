"""One start of msrun on this node: its processes, and how it really ended, which msrun does not report."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from mindtrain.cluster import supervisor
from mindtrain.cluster.hangs import Hang, Status
from mindtrain.cluster.logs import LogDisk, Logs, excerpt, stacks
from mindtrain.cluster.plan import Ending, Plan
from mindtrain.cluster.watching import ProcessWatch, abort, is_alive
from mindtrain.console.screen import Screen
from mindtrain.errors import InputError
from mindtrain.heartbeat import note_output
from mindtrain.progress import TextFile, text_variable_for

_GLANCE_SECONDS, _DISK_SECONDS = 1, 10


def _new_folder(plan: Plan) -> Path:
    """Make the attempt's log folder.

    It is named by the time, because a count would restart on an empty disk, and overwrite an earlier attempt's logs in
    the bucket.
    """
    name = f"attempt_{time.strftime('%Y%m%d_%H%M%S')}" + f"_node_{plan.node}" * (plan.nodes > 1)
    folders = (plan.log_dir.absolute() / f"{name}{'_' * count}" for count in itertools.count())
    folder = next(folder for folder in folders if not folder.exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--log_dir: cannot create '{folder}': {error.strerror}.") from None
    return folder


class Attempt:
    def __init__(self, plan: Plan, master: tuple[str, int], environment: dict[str, str]) -> None:
        self.plan, self.folder = plan, _new_folder(plan)
        self._names = [*map(str, plan.local_ranks), *[supervisor.SCHEDULER] * (plan.node == 0)]
        self._processes: dict[str, list[psutil.Process]] = {}
        self._groups: list[int] = []
        """Each worker has its own process group, which its supervisor leads."""
        self._ended: dict[str, Ending] = {}
        self._ending: Ending | None = None
        self._watches = {str(rank): ProcessWatch(f"Rank {rank}", rank) for rank in plan.local_ranks}
        for watch in self._watches.values():
            environment = environment | watch.environment
        self._screen: Screen | None = None
        if plan.shows_bar:
            self._text = TextFile()
            self._screen = Screen(self._watches[str(plan.shown_ranks[0])].file, self._text)
            environment = environment | {text_variable_for(plan.shown_ranks[0]): self._text.path}
        self._logs, self._disk = Logs(plan.shown_ranks, self._screen), LogDisk()

        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        if not (msrun := shutil.which("msrun", path=path)):
            raise InputError("There is no msrun on the PATH. It comes with MindSpore.")
        options = {
            "worker_num": plan.workers,
            "local_worker_num": plan.local_workers,
            "node_rank": plan.node,
            "master_addr": master[0],
            "master_port": master[1],
            "cluster_time_out": int(plan.cluster_time_out) if plan.cluster_time_out < float("inf") else -1,
            "log_dir": self.folder,
            "join": True,
            # This is no rank's number, so msrun shows no log. Its `tail` would lose the first and last lines.
            "tail_worker_log": plan.workers,
        }
        python = "python3" if shutil.which("python3", path=path) else "python"
        watched = [python, supervisor.__file__, str(self.folder), str(os.getpid()), str(plan.node)]
        environment = environment | {supervisor.COMMAND_VARIABLE: json.dumps(plan.command)}
        with (self.folder / "msrun.log").open("wb") as log:
            self._msrun = psutil.Popen(
                [msrun, *(f"--{name}={value}" for name, value in options.items()), *plan.msrun_options, *watched],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment | {"PATH": path, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Otherwise Ctrl+C would make msrun kill the workers and exit with 0.
            )

    def _recorded(self, name: str, kind: str) -> list[str]:
        path = self.folder / f".{name}.{kind}"
        return path.read_text().split() if path.exists() else []

    def _find_new_processes(self) -> None:
        for name in self._names:
            if name not in self._processes and (pids := self._recorded(name, "started")):
                self._processes[name] = []
                self._groups += [int(pids[0])] * (name != supervisor.SCHEDULER)
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._processes[name].extend(psutil.Process(int(pid)) for pid in pids)
                pattern = "scheduler.log" if name == supervisor.SCHEDULER else f"*_{name}.log"
                self._logs[name] = log = next(self.folder.glob(pattern))
                link = self.plan.log_dir / log.name  # This is where a bare msrun would put the log.
                with contextlib.suppress(OSError):
                    if link.is_symlink():
                        link.unlink()
                    link.symlink_to(log.relative_to(self.folder.parent))

    def poll(self) -> Ending | None:
        """Show what is new in the logs. Return the ending once a process has failed, or every worker has finished."""
        self._disk.answers(self._look, _GLANCE_SECONDS)
        if self._screen:
            self._screen.refresh()
            note_output()  # The bar has a clock, so a heartbeat would only break it.
        return self._ending

    def _look(self) -> None:
        msrun_code = self._msrun.poll()
        self._find_new_processes()
        self._logs.show()
        if self._ending is None:
            self._ended = {name: ending for name in self._processes if (ending := self._ending_of(name))}
            ending = self._ending_of_all(msrun_code)
            self._ending = self._ending or ending  # A hang may have been named while the disk was stalled.

    def _ending_of_all(self, msrun_code: int | None) -> Ending | None:
        if all(rank in self._ended and not self._ended[rank].code for rank in self._watches):
            return Ending(0)
        if failures := [ending for ending in self._ended.values() if ending.code]:
            return min(failures, key=lambda ending: ending.at)
        if msrun_code is None:
            return None
        log = self.folder / "msrun.log"
        message = f"msrun exited with code {msrun_code} before its workers. Its log is {log}:{excerpt(log)}"
        return Ending(2 if msrun_code == 2 else 1, message)

    def _worker(self, rank: str) -> psutil.Process | None:
        """Return the process that runs the command. The first of a rank's processes is its supervisor."""
        return next(iter(self._processes.get(rank, [])[1:]), None)

    def statuses(self) -> list[Status]:
        running = () if self._ending else (rank for rank in self._watches if rank not in self._ended)
        return [self._watches[rank].status(self._worker(rank) or self._msrun) for rank in running]

    def end_hung(self, hang: Hang) -> None:
        """If the hung rank is this node's, take its stack, and make that the attempt's ending."""
        rank = next((rank for rank, watch in self._watches.items() if watch.who == hang.who), None)
        if rank is None or self._ending:
            return
        log, found = self._logs.get(rank, self.folder / "msrun.log"), list[str]()
        if worker := self._worker(rank):
            abort(worker)
        if not self._disk.answers(lambda: found.append(stacks(log)), _DISK_SECONDS):
            detail = f"The disk that holds its log, {log}, does not answer."
        else:
            stack = f"Its Python stack:{found[0]}" if found[0] else "It gave no Python stack."
            detail = f"If the job was only slow, raise --hang_time_out. Its log is {log}. {stack}"
        self._ending = Ending(1, f"{hang.account} {detail}")

    def _ending_of(self, name: str) -> Ending | None:
        is_watched = bool(self._processes[name]) and is_alive(self._processes[name][0])
        if not (ended := self._recorded(name, "ended")):
            if is_watched:
                return None
            # Only SIGKILL ends a supervisor before it has recorded the exit code.
            ended = [str(-signal.SIGKILL), str(time.time())]
        if (code := int(ended[0])) == 0:
            return Ending(0)
        who, log = "The scheduler" if name == supervisor.SCHEDULER else f"Rank {name}", self._logs[name]
        how = f"exited with code {code}."
        if code < 0:
            how = f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}."
        return Ending(2 if code == 2 else 1, f"{who} {how} Its log is {log}:{excerpt(log)}", float(ended[1]))

    def ask_to_stop(self) -> bool:
        """Send the workers SIGTERM, on which they save. Return False if they have not all started."""
        self._disk.answers(self._find_new_processes, _DISK_SECONDS)
        for worker in filter(None, map(self._worker, self._watches)):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.terminate()
        return self._processes.keys() >= self._watches.keys()

    def close(self) -> None:
        """Kill msrun and all that it started. A worker's orphans are killed with its process group."""
        family: list[psutil.Process] = []
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._msrun.poll() is None:
                # It is suspended so that it starts no more workers.
                self._msrun.suspend()
                family += self._msrun.children(recursive=True)
        self._disk.answers(self._find_new_processes, _DISK_SECONDS)
        for process in itertools.chain(*self._processes.values()):
            with contextlib.suppress(psutil.NoSuchProcess):
                family += [process, *process.children(recursive=True)]
        for group in (self._msrun.pid, *self._groups):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._msrun.wait()
        deadline = time.monotonic() + 60  # A killed worker takes a while to release its card.
        while any(map(is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._disk.answers(lambda: self._logs.show(to_the_end=True), _DISK_SECONDS)
        if self._screen:
            self._screen.close()
            self._text.close()
        for watch in self._watches.values():
            watch.close()
