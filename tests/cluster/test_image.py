"""The ModelArts image's set-up, run under a root folder of the test's own, and the search for CANN."""

import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from mindtrain import cann
from mindtrain.config.sections import Context
from mindtrain.errors import MindtrainError
from mindtrain.parallel import device

ROOT = Path(__file__).parents[2]
SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
needs_no_cann = pytest.mark.skipif(Path("/usr/local/Ascend").exists(), reason="this machine has a CANN of its own")


def write(path, text):
    (path := Path(path).absolute()).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def stand_in_cann(folder, version="9.0.0", ending=""):
    home = write(f"{folder}/compiler/version.info", f"Version={version}\n").parents[1]
    return write(home / "set_env.sh", f"export ASCEND_HOME_PATH={home} LD_LIBRARY_PATH=$LD_LIBRARY_PATH\n{ending}\n")


def bash(*words, **variables):
    environment = {"PATH": SYSTEM_PATH, "HOME": str(Path.cwd()), "PYTHON": sys.executable} | variables
    return subprocess.run(["bash", *words], env=environment, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def _start_with_no_cann(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)


@pytest.mark.parametrize("name", ["cann", "ascend-toolkit", "nnae", "cann-9.0.0"])
def test_cann_is_found_under_each_name_and_in_the_first_folder_that_has_it(name):
    folders = [Path(folder).absolute() for folder in ("absent", "own", "shared")]
    shared = stand_in_cann(f"shared/{name}")
    assert cann.set_up_script(folders) == shared
    own = stand_in_cann(f"own/{name}")
    assert cann.set_up_script(folders) == own


def test_of_several_versions_only_the_current_one_is_chosen(tmp_path):
    old, new = stand_in_cann("cann-8.5.0"), stand_in_cann("cann-9.0.0")
    with pytest.raises(MindtrainError, match=re.escape(f"Source one of {old}, {new}.")):
        cann.set_up_script([tmp_path])
    Path("cann").symlink_to(old.parent)
    assert cann.set_up_script([tmp_path]).resolve() == old


@needs_no_cann
def test_the_error_for_no_npu_says_what_is_wrong_with_cann(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "has_ascend", lambda: False)
    context = Context(device_target="Ascend")
    assert re.search("CANN was not found under .*/usr/local/Ascend", device.device_problems(context)[0])
    script = stand_in_cann("Ascend/cann")
    assert f"Run `source {script}` first." in device.device_problems(context)[0]
    monkeypatch.setenv("ASCEND_HOME_PATH", str(script.parent))
    assert "CANN" not in device.device_problems(context)[0]


def boot(**variables):
    """Run the boot script, with a Python that prints what the job would start with."""
    job = '[ "$2" != mindtrain ] || exec echo "job: ${*:3} in $ASCEND_HOME_PATH."'
    python = write("python", f'#!/bin/bash\n{job}\nexec {sys.executable} "$@"\n')
    return bash(ROOT / "scripts/modelarts.sh", "--config", "a", PYTHON=str(python), **variables)


def test_the_boot_script_sets_cann_up_unless_the_image_has(tmp_path):
    script = stand_in_cann("Ascend/cann", ending='echo "given $#"; shift; python=other')
    finished = boot(ASCEND_HOME_PATH="removed")
    assert finished.stdout.startswith("given 0") and finished.stderr == ""
    assert finished.stdout.endswith(f"job: modelarts --config a in {script.parent}.\n")
    assert boot(ASCEND_HOME_PATH=str(tmp_path)).stdout == f"job: modelarts --config a in {tmp_path}.\n"


@pytest.mark.parametrize(
    "ending, said, code",
    [
        pytest.param(None, "warning: CANN was not found under", 0, marks=needs_no_cann),
        ("return 3", "set_env.sh failed with code 3", 0),
        ("unset ASCEND_HOME_PATH", "set_env.sh did not set ASCEND_HOME_PATH", 0),
        ("exit 0", "set_env.sh ended the shell", 1),
    ],
)
def test_the_boot_script_says_when_cann_is_absent_or_broken(ending, said, code):
    if ending:
        stand_in_cann("Ascend/ascend-toolkit", ending=ending)
    finished = boot()
    assert said in finished.stderr and finished.returncode == code
    assert ("job: " in finished.stdout) == (code == 0)


@pytest.mark.parametrize("version, said", [(None, "CANN was not found"), ("8.0.RC3", "does not accept CANN 8.0.RC3")])
def test_the_set_up_refuses_a_base_image_without_a_matching_cann(version, said):
    Path("root").mkdir()
    if version:
        stand_in_cann("root/usr/local/Ascend/ascend-toolkit", version)
    finished = bash(ROOT / "container/setup.sh", "root")
    assert finished.returncode == 1 and said in finished.stderr and not Path("root/home").exists()


def copy_build_context(context):
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            write(context / name, (ROOT / name).read_text())


def offline_pip(names):
    """Return the variables with which pip finds an empty wheel of each name, and builds with the tests' setuptools."""
    Path("wheels").mkdir()
    for name in names:
        with zipfile.ZipFile(f"wheels/{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    modules = write("modules/mindspore.py", "").parent
    write(modules / "obs.py", "")
    setuptools = distribution("setuptools")
    for name in {file.parts[0] for file in setuptools.files}:
        (modules / name).symlink_to(setuptools.locate_file(name))
    # pip reads PIP_NO_BUILD_ISOLATION backwards, and PIP_NO_COMPILE too.
    switches = {"NO_INDEX": "1", "NO_DEPS": "1", "NO_BUILD_ISOLATION": "0", "NO_COMPILE": "0", "FIND_LINKS": "wheels"}
    return {f"PIP_{name}": value for name, value in switches.items()} | {"PYTHONPATH": str(modules)}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("useradd", path=SYSTEM_PATH), reason="this machine has no useradd")
def test_the_set_up_makes_what_the_dockerfile_and_the_docs_count_on(tmp_path):
    dockerfile, root = (ROOT / "container/Dockerfile").read_text(), tmp_path / "root"
    steps = dict(re.findall(r"^(COPY|RUN|USER|WORKDIR|ENV PATH)[ =](.*)", dockerfile, re.MULTILINE))
    copy_build_context(Path(f"{root}{steps['COPY'].removeprefix('. ')}"))
    stand_in_cann(root / "usr/local/Ascend/cann", re.search(r"BASE_IMAGE=\S+:([\d.]+)", dockerfile)[1])
    # As in Ubuntu 24.04, both of the numbers that ModelArts needs are taken.
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/bash\nubuntu:x:1000:1000::/home/ubuntu:/bin/bash\n")
    write(root / "etc/group", "root:x:0:\nusers:x:100:\nubuntu:x:1000:\n")
    names = re.findall(r"^\w+", (ROOT / "container/requirements.txt").read_text().replace("-", "_"), re.MULTILINE)
    variables, is_root = offline_pip(names), os.geteuid() == 0
    if not is_root:  # Only root can give files away.
        variables["PATH"] = f"{write('tools/chown', 'true').parent}:{SYSTEM_PATH}"

    finished = bash(f"{root}{steps['RUN'].split()[1]}", root, **variables)
    assert finished.returncode == 0 and "Found CANN 9.0" in finished.stdout, finished.stderr

    user, home = steps["USER"], steps["WORKDIR"]
    _, account = (root / "etc/passwd").read_text().splitlines()
    assert re.fullmatch(f"{user}:[^:]*:1000:100::{home}:/bin/bash", account) and user == "ma-user"
    assert (root / "etc/group").read_text().split()[1:] == ["ma-group:x:100:", "HwHiAiUser:x:1000:ma-user"]
    programs = Path(f"{root}{steps['ENV PATH'].split(':')[0]}")
    installed = {path.name.split("-")[0] for path in programs.parent.glob("lib/*/site-packages/*.dist-info")}
    assert installed >= {"mindtrain", "sympy", *names}
    if is_root:
        owners = {(found.st_uid, found.st_gid) for found in map(os.lstat, (root / "home").rglob("*"))}
        assert owners == {(1000, 100)}
    boot_script = re.search(r"^bash (/\S+/modelarts.sh)", (ROOT / "docs/image.md").read_text(), re.MULTILINE)[1]
    assert boot_script in finished.stdout and Path(f"{root}{boot_script}").parent == programs
    stand_in_cann("Ascend/cann")
    path = f"{programs}:{SYSTEM_PATH}"
    started = bash(f"{root}{boot_script}", "--config", "a", PATH=path, PYTHON="", PYTHONPATH=variables["PYTHONPATH"])
    # The installed package starts, and stops at the empty stand-in for MindSpore.
    assert "Using the CANN in" in started.stdout and "mindtrain needs MindSpore 2.9" in started.stderr


def test_the_wheel_check_looks_inside_a_wheel_that_claims_any_machine():
    pytest.importorskip("tomllib")
    needs_of_binaries = runpy.run_path(str(ROOT / "scripts/check_aarch64.py"))["needs_of_binaries"]

    def wheel(machine):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr("a/core.cpython-311-linux-gnu.so", bytes(18) + bytes([machine, 0]) + b"GLIBC_2.17")
            archive.writestr("a/lib/libplugin.so.2", b"GLIBC_2.34 GLIBC_2.4")
        return file

    aarch64, x86_64 = 183, 62
    assert re.search("aarch64 code, glibc 2.17 for 1 .* 2.34 for 1 ", needs_of_binaries("a", wheel(aarch64)))
    with pytest.raises(SystemExit, match="not for aarch64"):
        needs_of_binaries("a", wheel(x86_64))
