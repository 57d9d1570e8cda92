"""The process in which a tracker's client runs: `sender.py CLIENT DESCRIPTOR PARENT_PID TIME_OUT`.

Here the client may fork, wrap stdout, take signals over, hang or crash, and training notices none of it. It reads a
`start`, any number of `log`s and a `finish` from the descriptor's file, and answers on stdout. It is run as a script,
so that it loads nothing but the client.
"""

import contextlib
import json
import os
import shlex
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

INFO, WARNING, FAILED, DONE = "info", "warning", "failed", "done"
_POLL_SECONDS = 0.1
_KILLED = {"state": "failed", "reason": "The training process was killed, or crashed."}


class Wandb:
    # W&B shows a run as finished for 0, as killed for 255, and otherwise as failed.
    _EXIT_CODES = {"finished": 0, "stopped_early": 0, "stopped": 255}

    def __init__(self, start: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # Left alone, it would upload the command line, which may hold a credential, and the code and the packages.
        private = wandb.Settings(
            console="off",
            save_code=False,
            disable_code=True,
            disable_git=True,
            sagemaker_disable=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            id=start["id"],
            resume="allow",
            dir=os.path.dirname(start["folder"]),  # It adds `wandb` itself.
            project=start["project"] or os.environ.get("WANDB_PROJECT") or "mindtrain",
            name=start["name"] or os.environ.get("WANDB_NAME") or start["default_name"],
            entity=start["team"] or None,
            group=start["group"] or None,
            tags=start["tags"] or None,
            mode=start["mode"],
            config=start["recipe"],
            allow_val_change=True,
            settings=private,
        )
        # W&B drops a row whose own step goes back, as it does after a resume. So ours is a metric, and the x axis.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self.offline_folder = os.path.dirname(self._run.dir) if self._run.offline else None
        self.url = None if self._run.offline or self._run.disabled else self._run.url

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def finish(self, outcome: dict[str, Any]) -> None:
        self._run.summary.update({"outcome": outcome})
        self._run.finish(self._EXIT_CODES.get(outcome["state"], 1))


class SwanLab:
    _STATES = {"finished": "success", "stopped_early": "success", "stopped": "aborted"}

    def __init__(self, start: dict[str, Any]) -> None:
        import swanlab

        # `runtime` has the command line, which may hold a credential. The cards' use is still recorded.
        private = swanlab.Settings(
            interactive=False,
            terminal=swanlab.Settings.Terminal(proxy_type="none"),
            probe=swanlab.Settings.Probe(runtime=False, requirements=False, conda=False, git=False),
            **({"mode": start["mode"]} if start["mode"] else {}),
        )
        self._run = swanlab.init(
            id=start["id"],
            resume="allow",
            log_dir=start["folder"],
            project=start["project"] or private.project.name or "mindtrain",
            name=start["name"] or private.experiment.name or start["default_name"],
            workspace=start["team"] or None,
            group=start["group"] or None,
            tags=start["tags"] or None,
            config=start["recipe"],
            settings=private,
        )
        self.offline_folder = str(self._run.dir) if self._run.mode == "offline" else None
        self.url = self._run.url if self._run.mode == "online" else None

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log(figures, step=step)

    def finish(self, outcome: dict[str, Any]) -> None:
        self._run.config.update({"outcome": outcome})
        state = self._STATES.get(outcome["state"], "crashed")
        self._run.finish(state, error=outcome["reason"] if state == "crashed" else None)


_CLIENTS: dict[str, type[Wandb | SwanLab]] = {"wandb": Wandb, "swanlab": SwanLab}


def _messages(descriptor: int, parent: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Follow the file as it grows. If the parent dies, end with a `finish` that says so."""
    place, unread = 0, b""
    while True:
        is_orphan = os.getppid() != parent
        if received := os.pread(descriptor, 1 << 20, place):
            place += len(received)
            *lines, unread = (unread + received).split(b"\n")
            yield from map(json.loads, lines)
        elif is_orphan:
            yield "finish", _KILLED
        else:
            time.sleep(_POLL_SECONDS)


def _end_after(parent: int, seconds: float) -> None:
    """See that a client that hangs does not outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(5 * _POLL_SECONDS)
    time.sleep(seconds)
    os.killpg(0, signal.SIGKILL)


def _without_keys(text: str) -> str:
    for name in ("WANDB_API_KEY", "SWANLAB_API_KEY"):
        if key := os.environ.get(name, "").strip():
            text = text.replace(key, f"${name}")
    return text


def _described(error: BaseException) -> str:
    print(_without_keys(traceback.format_exc()), file=sys.stderr)
    return _without_keys(f"{type(error).__name__}: {error}").splitlines()[0].rstrip(".")


def _started(client: str, start: dict[str, Any], answer: Callable[[str, str], None]) -> Wandb | SwanLab:
    try:
        run = _CLIENTS[client](start)
    except Exception as error:
        if start["mode"] == "offline":
            raise
        why = _described(error)
        run = _CLIENTS[client](start | {"mode": "offline"})
        answer(WARNING, f"could not go online ({why}). If you are not logged in, run `{client} login`.")
    if run.offline_folder:
        answer(INFO, f"is offline. To upload this run: {client} sync {shlex.quote(run.offline_folder)}")
    elif run.url:
        answer(INFO, f"has this run at {run.url}")
    return run


def main(client: str, descriptor: int, parent: int, time_out: float) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # Whatever the client prints goes to its log.
    threading.Thread(target=_end_after, args=(parent, time_out), daemon=True).start()

    def answer(kind: str, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(answers, json.dumps([kind, text]).encode() + b"\n")

    try:
        messages = _messages(descriptor, parent)
        run = _started(client, next(messages)[1], answer)
        for kind, content in messages:
            if kind == "finish":
                run.finish(content)
                break
            run.log(content.pop("step"), content)
    except Exception as error:
        answer(FAILED, _described(error))
    else:
        answer(DONE, "")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
