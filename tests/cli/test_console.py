"""The progress bar and the closing lines, as a real pseudo-terminal shows them."""

import fcntl
import os
import re
import shlex
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pyte
import pytest
from helpers import metrics, random_samples, save_recipe, small_recipe
from wcwidth import wcswidth

from mindtrain.console.bar import bar_text
from mindtrain.progress import Steps
from mindtrain.training.time_left import TimeLeft


class Terminal:
    """Runs Python as a shell would, and types each key of `keys` once its text has been shown."""

    def __init__(self, *words, keys=(), columns=100):
        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 200, columns, 0, 0))
        process = subprocess.Popen(
            # The shell stays, as a user's does, so the terminal is not hung up when the program dies.
            ["sh", "-c", 'trap : INT; "$@"; code=$?; sleep 0.5; exit $code', "sh", sys.executable, *map(str, words)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "MINDTRAIN_HEARTBEAT_SECONDS": "0.3"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        written, keys = b"", list(keys)
        with open(ours, "r+b", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                written += terminal.read(1 << 16)
                if keys and keys[0][0].encode() in written:
                    keys.pop(0)[1](terminal)
        self.code, self.written = process.wait(), written.decode()
        pyte.ByteStream(screen := pyte.Screen(columns, 200)).feed(written)
        self.lines = "\n".join(line.rstrip() for line in screen.display).rstrip().splitlines()
        self.text = "\n".join(self.lines)


NOISY = """
import os, pathlib, time, warnings
import mindtrain
from mindtrain.training.callbacks import Callback

@mindtrain.register("callback")
class Noisy(Callback):
    def on_step_end(self, trainer, metrics):
        if metrics["step"] == 3:
            os.write(2, b"[WARNING] DEVICE(1,7f,python): native noise\\n[ERROR] DEVICE(1,7f,python): native fault\\n")
            warnings.warn("Python noise")
            print("The callback's own \\x1b[2J line")
            while not pathlib.Path("go").exists():
                time.sleep(0.05)
"""


def noisy_recipe():
    Path("own").mkdir()
    Path("own/noisy.py").write_text(NOISY)
    overrides = {
        "output_dir": "my run",
        "register_path": "own",
        "callbacks": [{"type": "Noisy"}],
        "runner_config.batch_size": 2,
        "do_eval": True,
        "eval_step_interval": 2,
        "eval_dataset.data_loader": {"type": "HFDataLoader", "path": "json", "data_files": "data.jsonl"},
    }
    return save_recipe(small_recipe(".", random_samples([8] * 10), overrides))


def check_quiet_screen(terminal, log):
    steps = metrics("my run")
    assert re.search(rf" 3/5, loss {steps[2]['loss']:.4g}, \d\d:\d\d left, [\d,]+ tokens/s, MFU \d", terminal.written)
    assert f"[step 2] Evaluation: loss {steps[1]['eval_loss']:.6f}" in terminal.text
    assert "[ERROR] DEVICE(1,7f,python): native fault" in terminal.lines
    assert r"The callback's own \x1b[2J line" in terminal.lines
    assert sum("%|" in line for line in terminal.lines) == 1 and "Warning" not in terminal.text
    for routine in ("native noise", "Python noise", "{ Epoch:[  1/  1], step:[    2/    5], loss", "Rank 0 is still"):
        assert routine in log and routine not in terminal.written


def go(_):
    Path("go").touch()


@pytest.mark.slow
def test_a_run_shows_one_bar_and_ctrl_c_says_how_to_resume():
    keys = [(" 3/5, loss", lambda terminal: terminal.write(b"\x03")), ("^C", go)]
    terminal = Terminal("-m", "mindtrain", "run", "--config", noisy_recipe(), keys=keys)
    log = Path("my run/run.log").read_text()
    check_quiet_screen(terminal, log)
    assert terminal.code == 1 and "[step 3] Saved my run/checkpoint/" in terminal.text
    assert "error: Stopped by SIG" in terminal.text and "error: Stopped by SIG" in log
    assert terminal.lines[-6:] == [
        "Stopped at step 3 of 5.",
        "  Results: my run",
        "  Log:     my run/run.log",
        "Next:",
        "  mindtrain run --config recipe.yaml --resume_training True",
        "  mindtrain report 'my run'",
    ]


@pytest.mark.slow
def test_the_launcher_shows_the_same_bar_and_closes_once():
    words = ("-m", "mindtrain", "launch", "--workers", 2, "--config", noisy_recipe())
    terminal = Terminal(*words, keys=[(" 3/5, loss", go)])
    assert terminal.code == 0, terminal.text
    check_quiet_screen(terminal, log := Path("my run/msrun_log/worker_0.log").read_text())
    assert "Next:" not in log and "The launcher is still waiting for the workers" not in terminal.written
    assert terminal.text.count("Finished 5 steps.") == 1 and "100%|" in terminal.text
    assert [shlex.split(line)[1:3] for line in terminal.lines[-3:]] == [
        [command, "my run"] for command in ("chat", "report", "export")
    ]


def in_capture(body, log="run.log", **options):
    code = (
        "import ctypes, os, pathlib, resource, signal, threading, time, tqdm\n"
        "signal.signal(signal.SIGINT, signal.SIG_DFL)\n"
        "from mindtrain.console.capture import captured\n"
        "from mindtrain.heartbeat import phase\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"with captured(pathlib.Path({log!r})), phase('compiling'):\n"
        f"    os.write(2, b'its last words\\n'); {body}"
    )
    return Terminal("-c", code, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "code", "said"),
    [
        ("ctypes.string_at(0)", 128 + signal.SIGSEGV, "Fatal Python error: Segmentation fault"),
        ("os.abort()", 128 + signal.SIGABRT, "Fatal Python error: Aborted"),
        ("os.fork() or time.sleep(0.4); os.kill(os.getpid(), 9)", 128 + 9, "crashed or was killed"),
        ("os._exit(3)", 3, "crashed or was killed"),
    ],
)
def test_a_crash_is_never_hidden(death, code, said):
    terminal = in_capture(death)
    assert terminal.code == code
    for text in (terminal.text.replace("\n", " "), Path("run.log").read_text()):
        assert text.count("its last words") == 1 and said in text and "while compiling." in text


@pytest.mark.slow
def test_ctrl_c_is_not_taken_for_a_crash():
    keys = [("Compiling (", lambda terminal: terminal.write(b"\x03"))]
    terminal = in_capture("time.sleep(60)", keys=keys)
    assert terminal.lines == ["error: the run was ended by Ctrl+C while compiling. Its log is run.log."]


@pytest.mark.slow
def test_tracebacks_are_shown_once_and_logged():
    terminal = in_capture("t = threading.Thread(target=lambda: {}['in a thread']); t.start(); t.join(); int('main')")
    for text in (terminal.text, Path("run.log").read_text()):
        assert text.count("KeyError: 'in a thread'") == text.count("ValueError: invalid literal") == 1
    assert terminal.code == 1 and "its last words" not in terminal.written


@pytest.mark.slow
def test_a_download_shows_in_the_bars_place_and_leaves_one_line_in_the_log():
    body = "[time.sleep(0.02) for _ in tqdm.tqdm(iter(lambda: os.path.exists('go'), True), 'weights', disable=None)]"
    terminal = in_capture(body, keys=[("Weights: ", go)])
    assert terminal.lines == [] and Path("run.log").read_text().count("weights: ") == 1


@pytest.mark.slow
def test_a_log_that_has_no_place_stops_nothing():
    assert in_capture("pass", "absent/run.log").code == 0 and not Path("absent").exists()
    Path("run.log").mkdir()
    terminal = in_capture("pass")
    assert (terminal.code, terminal.lines) == (0, ["warning: the log cannot be written to run.log: Is a directory."])


@pytest.mark.parametrize("columns", [10, 40, 80, 200])
def test_the_bar_never_wraps(columns):
    steps = Steps(1200, 50_000, 1.2345, 152_000.4, 0.4312, 93_784)
    for known, doing in ((steps, ""), (steps, "uploading {检查点}" * 20), (None, "uploading {检查点}" * 20)):
        assert 0 < wcswidth(bar_text(known, doing, columns)) < columns
    figures = " 1200/50000, loss 1.234, 26:03:04 left, 152,000 tokens/s, MFU 43.1%"
    assert bar_text(steps, "", columns).endswith(figures) == (columns >= 80)
    assert bar_text(Steps(1, 2, float("nan")), "", 80, is_ascii=True).endswith("| 1/2, loss nan")


@pytest.mark.parametrize("sink_size", [1, 4])
def test_the_time_left_leaves_out_compiling_and_counts_evaluations(sink_size):
    """Compiling takes 600 s, a step 2 s, and an evaluation after every fourth step 4 s."""
    now = 0.0
    left = TimeLeft(lambda: now)
    for pause in range(sink_size, 41, sink_size):
        seconds = 2.0 * sink_size + 600 * (pause == sink_size)
        now += seconds + 4 * (pause % 4 == 0)
        for step in range(pause - sink_size + 1, pause + 1):
            left.see(seconds / sink_size, step == pause)
            assert left.seconds_for(100) is None if pause == sink_size else 199 < left.seconds_for(100) < 340
    assert left.seconds_for(100) == pytest.approx(300, rel=0.01)
    now += 20
    left.see(20.0, True)
    assert left.seconds_for(100) < 420  # One step that is ten times as slow does not make it 2,000.
