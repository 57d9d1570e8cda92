"""`mindtrain doctor` on stand-in machines. tests/kernels/test_on_ascend.py has its comparison of the kernels."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mindtrain import cann, versions
from mindtrain.cli import main
from mindtrain.doctor import child, environment, examination, kernels, npu_smi, software
from mindtrain.doctor.findings import Finding

ROOT = Path(__file__).parents[2]
RULE = "+===========================+===============+==============================+"


def table(*cards, processes=()):
    """Each card is its health and its used memory. The boards start at 4, as they may in a container."""
    lines = ["| NPU   Name | Health | Power(W) Temp(C) |", "| Chip | Bus-Id | Memory-Usage(MB) HBM-Usage(MB) |", RULE]
    for number, (health, used) in enumerate(cards, 4):
        lines += [f"| {number}     910B3    | {health}   | 90.1   40    0    / 0    |"]
        lines += [f"| 0        | 0000:C{number}:00.0  | 0     0    / 0     {used:<5}/ 65536   |", RULE]
    lines += ["| NPU     Chip   | Process id    | Process name   | Process memory(MB)   |", RULE]
    return "\n".join([*lines, *processes, "| No running processes found in NPU 9   |", RULE])


IDLE = ("OK", 3400)


class Machine:
    """A laptop, until `add_npus` makes it a sound server."""

    def __init__(self, root, patch, capsys):
        self.root, self.patch, self.capsys = root, patch, capsys
        self.ascend, self.seen, self.compared_on = root / "usr/local/Ascend", 0, []
        for name in ("tmp", "dev/shm"):
            (root / name).mkdir(parents=True)
        for name in environment.variables():
            patch.delenv(name)
        patch.setenv("PATH", str(root / "bin"))
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        self.program("bin/c++", "exit 0")
        self.write("sys/bus/pci/devices/network/vendor", "0x19e5\n")
        self.write("sys/bus/pci/devices/network/device", "0xa222\n")
        patch.setattr(examination, "ROOT", root)
        patch.setattr(cann, "usual_folders", lambda: [self.ascend])
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * 2**30))
        patch.setattr(software, "check_import", lambda _: (Finding("MindSpore", "ok", "2.9.0"), self.seen))
        patch.setattr(kernels, "on_card", self.compare)

    def compare(self, names, number, seconds):
        self.compared_on.append(number)
        return child.Outcome("", "", {"has_fused_kernels": True} | {name: {"differences": [0]} for name in names})

    def write(self, name, text=""):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, script):
        self.write(name, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def show(self, text, code=0):
        self.program("usr/local/sbin/npu-smi", f"echo '{text}'; exit {code}")

    def add_npus(self):
        self.seen = 2
        self.write("sys/bus/pci/devices/npu/vendor", "0x19e5\n")
        self.write("sys/bus/pci/devices/npu/device", "0xd802\n")
        for name in ("davinci4", "davinci5", "davinci_manager", "devmm_svm", "hisi_hdc"):
            self.write(f"dev/{name}")
        self.write(self.ascend / "driver/version.info", "ascendhal_version=7.35.23\nVersion=25.5.1\n")
        self.show(table(IDLE, IDLE))
        home = self.write(self.ascend / "cann/set_env.sh").parent
        self.set_cann("9.0.0")
        parts = {"ASCEND_HOME_PATH": "", "ASCEND_OPP_PATH": "opp", "LD_LIBRARY_PATH": "lib64"}
        for name, part in (parts | {"PYTHONPATH": "opp/built-in/op_impl/ai_core/tbe"}).items():
            self.patch.setenv(name, str(home / part))
        return self

    def set_cann(self, version):
        self.write(self.ascend / "cann/compiler/version.info", f"Version={version}\n")

    def remove(self, *names):
        for path in (self.root / name for name in names):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def unsource(self):
        self.patch.delenv("ASCEND_HOME_PATH")

    def deny(self, prefix):
        """Root may open any file, so a mode would not do."""
        access = os.access
        self.patch.setattr(
            os, "access", lambda path, mode: not Path(path).name.startswith(prefix) and access(path, mode)
        )

    def report(self):
        code = main(["doctor", "--json"])
        report = json.loads(self.capsys.readouterr().out)
        assert (code, report["ok"]) == ((1, False) if report["errors"] else (0, True))
        return report


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    return Machine(tmp_path / "root", monkeypatch, capsys)


def test_a_laptop_is_healthy(machine):
    report = machine.report()
    assert report["errors"] == report["notes"] == machine.compared_on == []
    assert report["versions"]["mindspore"].startswith("2.9.") and report["versions"]["cann"] is None


def test_a_sound_server_is_healthy_and_has_its_kernels_compared(machine):
    report = machine.add_npus().report()
    assert {finding["status"] for finding in report["findings"]} == {"ok"}
    assert (report["versions"]["cann"], report["versions"]["driver"]) == ("9.0.0", "25.5.1")
    assert [(card["npu"], card["used_mib"]) for card in report["cards"]] == [(4, 3400), (5, 3400)]
    assert machine.compared_on == [0] and report["kernels"].keys() == kernels.TOLERANCES.keys()


def setting(name, value):
    return lambda machine: machine.patch.setenv(name, value)


def with_room(gib, name):
    def usage(folder):
        return SimpleNamespace(free=(gib if folder.name == name else 100) * 2**30)

    return lambda machine: machine.patch.setattr(shutil, "disk_usage", usage)


TABLE = json.dumps({"status": "completed", "server_list": [{"device": [{}] * 8}] * 2})
FAULTS = {
    "no CANN": (lambda m: (m.unsource(), m.remove(m.ascend / "cann")), "errors", "was not found", "Install CANN 9.0"),
    "not sourced": (Machine.unsource, "errors", "not set up. Run `source ", "cann/set_env.sh"),
    "stale home": (setting("ASCEND_HOME_PATH", "/gone"), "errors", "'/gone', which is not a folder", "`source "),
    "path replaced": (setting("PYTHONPATH", "mine"), "notes", "not in PYTHONPATH", "set_env.sh again"),
    "old CANN": (lambda m: m.set_cann("8.0.RC3"), "errors", "8.0.RC3", "accepts only 8.2"),
    "accepted CANN": (lambda m: m.set_cann("8.3.RC2"), "notes", "8.3.RC2", "built with 9.0"),
    "no version": (lambda m: m.set_cann(""), "notes", "version.info"),
    "no driver": (lambda m: m.remove(m.ascend / "driver"), "errors", "no driver in", "Install"),
    "not loaded": (lambda m: m.remove("dev/davinci4", "dev/davinci5"), "errors", "/dev/davinciN", "dmesg"),
    "not passed in": (lambda m: m.remove("dev/hisi_hdc"), "errors", "hisi_hdc", "--device"),
    "closed": (lambda m: m.deny("davinci"), "errors", "may not open", "group"),
    "one closed": (lambda m: m.deny("davinci5"), "notes", "may not open", "davinci5"),
    "no npu-smi": (lambda m: m.remove("usr/local/sbin"), "notes", "npu-smi was not found"),
    "held": (lambda m: m.show("the device is used. ret is -8020", 1), "errors", "exit code 1", "Another container"),
    "unread": (lambda m: m.show("a new form"), "notes", "No card was recognised"),
    "alarm": (lambda m: m.show(table(IDLE, ("Alarm", 0))), "errors", "Card 1", "-t health -i 5 -c 0"),
    "warning": (lambda m: m.show(table(IDLE, ("Warning", 0))), "notes", "Card 1", "health Warning"),
    "busy": (
        lambda m: m.show(table(IDLE, IDLE, processes=["| 5  0 | 77 | python | 9 |"])),
        "notes",
        "1: ",
        "77 python",
    ),
    "busy elsewhere": (lambda m: m.show(table(IDLE, ("OK", 60156))), "notes", "60,156", "another container"),
    "unseen": (lambda m: setattr(m, "seen", 0), "errors", "sees 0 of the 2"),
    "no such card": (setting("ASCEND_RT_VISIBLE_DEVICES", "4,5"), "errors", "'4,5'", "from 0 to 1"),
    "full": (lambda m: with_room(0.01, Path.cwd().name)(m), "errors", "Working folder", "--output_dir"),
    "small cache": (with_room(1, "root"), "notes", "Cache", "XDG_CACHE_HOME"),
    "small shm": (with_room(1 / 16, "shm"), "notes", "0.06 GiB", "--shm-size"),
    "no TMPDIR": (setting("TMPDIR", "gone"), "notes", "gone cannot be written"),
    "no compiler": (lambda m: m.remove("bin/c++"), "notes", "apt install g++"),
    "old compiler": (lambda m: m.program("bin/c++", "exit 1"), "notes", "C++17"),
    "lost table": (setting("RANK_TABLE_FILE", "gone"), "notes", "not a file", "unset RANK_TABLE_FILE"),
    "table": (lambda m: setting("RANK_TABLE_FILE", str(m.write("t", TABLE)))(m), "notes", "16 cards on 2 servers"),
    "bad table": (lambda m: setting("RANK_TABLE_FILE", str(m.write("t", "[]")))(m), "notes", "cannot be read"),
    "short wait": (setting("HCCL_EXEC_TIMEOUT", "60"), "notes", "unset HCCL_EXEC_TIMEOUT"),
    "long wait": (setting("HCCL_CONNECT_TIMEOUT", "9000"), "notes", "120 to 7200"),
    "no number": (setting("MS_NODE_TIMEOUT", "2h"), "errors", "not a number"),
    "dry run": (setting("MS_SIMULATION_LEVEL", "1"), "errors", "only pretends"),
    "broken check": (lambda m: m.patch.setattr(software, "versions", lambda: 1 / 0), "errors", "ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_what_to_do(machine, fault):
    plant, kind, *phrases = FAULTS[fault]
    plant(machine.add_npus())
    report = machine.report()
    assert any(all(phrase in line for phrase in phrases) for line in report[kind]), report["findings"]
    assert bool(report["errors"]) == (kind == "errors")


def test_a_user_outside_the_devices_group_is_told_to_join_it(machine, monkeypatch):
    machine.add_npus().deny("davinci")
    monkeypatch.setattr(os, "getegid", lambda: -1)
    monkeypatch.setattr(os, "getgroups", list)
    assert f"--group-add {machine.root.stat().st_gid}" in machine.report()["errors"][0]


@pytest.mark.parametrize(
    ("cards", "visible", "used"),
    [([("OK", 30000), IDLE], "0,1", [1]), ([("Critical", 0), IDLE], "1", [1]), ([IDLE, ("OK", 30000)], "1", [])],
)
def test_kernels_run_only_on_a_free_card_that_the_user_chose(machine, monkeypatch, cards, visible, used):
    machine.add_npus().show(table(*cards))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert not machine.report()["errors"] and machine.compared_on == used


def test_a_board_with_two_chips_is_two_cards():
    rows = ["| 3  Ascend910 | OK | 160.0  30  0 / 0 |", "| 0  6 | 0000:81:00.0 | 0  0 / 0  3100 / 65536 |", RULE]
    rows += ["| 3  Ascend910 | OK | -  30  0 / 0 |", "| 1  7 | 0000:83:00.0 | 0  0 / 0  50000/ 65536 |", RULE]
    rows += ["| NPU  Chip | Process id | Process name | Process memory(MB) |", "| 3  1 | 42 |   | 47000 |"]
    cards = npu_smi.parse("\n".join(rows))
    assert [(card.chip, card.used_mib, card.processes) for card in cards] == [(0, 3100, []), (1, 50000, ["42"])]


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_no_credential_is_printed(machine, monkeypatch, capsys, words):
    machine.add_npus()
    for name in ("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "MINDTRAIN_JOB_SECRET", "HF_TOKEN", "MS_UNLISTED"):
        monkeypatch.setenv(name, f"hush-{name}")
    monkeypatch.setenv("HF_ENDPOINT", "https://me:hush@hub.invalid/?sign=hush")
    monkeypatch.setenv("OBS_ENDPOINT", "me:hush@obs.invalid")
    monkeypatch.setenv("https_proxy", "me:hush@proxy.invalid")
    monkeypatch.setenv("RANK_TABLE_FILE", "obs://me:hush@bucket/table.json")
    said = f"$OBS_SECRET_ACCESS_KEY $MINDTRAIN_JOB_SECRET $HF_ENDPOINT hf_{'hush' * 8}"
    machine.program("usr/local/sbin/npu-smi", f'echo "quoted {said}"; echo "{"x" * 292}$HF_TOKEN"; exit 1')
    assert main(["doctor", *words]) == 1
    printed = "".join(capsys.readouterr())
    assert "hush" not in printed and "MS_UNLISTED" not in printed
    assert all(part in printed for part in ("quoted ***", "obs.invalid", "bucket/table.json", "HF_TOKEN", "(set)"))


@pytest.mark.parametrize("words", [["--chip", "910B1"], ["--virtual", "--chip", "x"], ["--kernels", "x"], ["--x"]])
def test_a_wrong_option_is_in_the_json(capsys, words):
    assert main(["doctor", "--json", *words]) == 2
    assert json.loads(capsys.readouterr().out)["errors"]


@pytest.mark.parametrize(
    ("source", "seconds", "phrases"),
    [
        (
            "raise ImportError('libgomp.so.1: cannot allocate memory in static TLS block')",
            60,
            ["libgomp", "LD_PRELOAD"],
        ),
        ("import os; os.kill(os.getpid(), 9)", 60, ["signal 9", "out of memory"]),
        ("import os; os._exit(0)", 60, ["ended the process", "--force-reinstall"]),
        ("import signal; signal.pause()", 0.5, ["did not finish", "--time_limit"]),
        ("import os\ndef stuck(): os.kill(os.getpid(), 15)\nstuck()", 60, ["signal 15", "line 2 in stuck"]),
        ("__version__ = '2.9.0'", 60, ["Counting the NPUs failed", "the driver"]),
    ],
)
def test_a_mindspore_that_breaks_is_survived(tmp_path, monkeypatch, source, seconds, phrases):
    Path("mindspore").mkdir()
    Path("mindspore/__init__.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", ".")
    finding, seen = software.check_import(seconds)
    assert (finding.status, seen) == ("error", None) and all(phrase in str(finding) for phrase in phrases), finding


@pytest.mark.slow
@pytest.mark.parametrize(("version", "phrase"), [(None, "is not installed"), ("2.7.1", "2.7.1 is installed")])
def test_it_works_with_no_library_at_all(tmp_path, version, phrase):
    if version:
        Path("mindspore").mkdir()
        Path("mindspore/__init__.py").write_text(f"__version__ = '{version}'")
    words = [sys.executable, "-S", "-m", "mindtrain", "doctor", "--virtual"]
    finished = subprocess.run(words, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert finished.returncode == 1 and f"error: MindSpore: MindSpore {phrase}" in finished.stderr
    assert "Not installed: mindformers" in finished.stdout and "because MindSpore does not work" in finished.stdout
    assert "check itself failed" not in finished.stdout


@pytest.mark.parametrize(
    ("records", "status", "phrase"),
    [
        ({}, "error", "crashed, before the first kernel"),
        ({"has_fused_kernels": True, "rope": {"differences": [0]}}, "error", "crashed, at gelu"),
        ({"has_fused_kernels": False}, "note", "first-generation"),
    ],
)
def test_a_comparison_that_stops_says_where(records, status, phrase):
    last = kernels.check_kernels(["rope", "gelu"], child.Outcome("crashed", "", records), "card 0")[-1]
    assert last.status == status and phrase in last.found


def test_the_releases_of_cann_are_those_of_the_wheel():
    import mindspore
    from mindspore.run_check._check_version import AscendEnvChecker

    assert tuple(AscendEnvChecker(None).version) == versions.CANN_ACCEPTED
    built_with = Path(mindspore.__path__[0], "lib/plugin/ascend/custom_ascendc_910b/version.info").read_text()
    assert f"={versions.CANN}." in built_with
