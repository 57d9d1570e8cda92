"""Resolve all that the ModelArts image installs, for aarch64 Linux and each supported Python, from any machine.

It prints which packages have wheels, the glibc that those need, and what the rest need in order to build. It fails if
a version cannot be resolved or built, or if a wheel holds another processor's code. Needs Python 3.11 or later, and uv.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import IO, Any

import tomllib
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).parent.parent
_ELF_AARCH64 = 183
_PURE = "wheel, pure Python"


def supported_pythons() -> list[str]:
    allowed = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    return list(allowed.filter(f"3.{minor}" for minor in range(30)))


def resolve(python: str, glibc: str) -> list[dict[str, Any]]:
    """pip cannot resolve for another machine once a package has no wheel. uv can, but must be told pip's index."""
    setting = subprocess.run([sys.executable, "-m", "pip", "config", "get", "global.index-url"], capture_output=True)
    index = os.environ.get("PIP_INDEX_URL") or setting.stdout.decode().strip()
    command = ["uv", "pip", "compile", "pyproject.toml", "container/requirements.txt", "--extra=obs", "--quiet"]
    target = [f"--python-version={python}", f"--python-platform=aarch64-manylinux_{glibc.replace('.', '_')}"]
    lock = subprocess.check_output(
        [*command, *target, "--format=pylock.toml", "--no-python-downloads"],
        cwd=ROOT,
        env=({"UV_DEFAULT_INDEX": index} if index else {}) | os.environ,
        text=True,
    )
    return tomllib.loads(lock)["packages"]


def needs_of(package: dict[str, Any]) -> str:
    wheels = {wheel["url"]: parse_wheel_filename(wheel["url"].split("/")[-1])[3] for wheel in package.get("wheels", [])}
    if not wheels:
        return _needs_of_source(package["sdist"]["url"])
    tags = {tag for of_wheel in wheels.values() for tag in of_wheel}
    if minors := [minor for tag in tags if (minor := _glibc_minor(tag.platform))]:
        return f"wheel, glibc 2.{min(minors)}"
    if any(tag.interpreter.startswith("py") for tag in tags):
        return _PURE
    # A wheel for one Python on any machine, as MindSpore's is, holds compiled code that its name does not describe.
    with urllib.request.urlopen(next(iter(wheels))) as download, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(download, file)
        return needs_of_binaries(package["name"], file)


def _glibc_minor(platform: str) -> int | None:
    found = re.match(r"manylinux_2_(\d+)_", platform.replace("manylinux2014", "manylinux_2_17"))
    return int(found[1]) if found else None


def needs_of_binaries(name: str, file: IO[bytes]) -> str:
    minors = []
    with zipfile.ZipFile(file) as wheel:
        modules = [member for member in wheel.namelist() if re.search(r"\.cpython-.*\.so$", member)]
        if any(int.from_bytes(wheel.open(member).read(20)[18:], "little") != _ELF_AARCH64 for member in modules):
            sys.exit(f"error: the wheel of {name} is labelled for any machine, but its code is not for aarch64.")
        for member in wheel.namelist():
            if re.search(r"\.so(\.\d+)*$", member):
                minors.append(max(map(int, re.findall(rb"GLIBC_2\.(\d+)", wheel.read(member))), default=17))
    shares = (f"2.{minor} for {count} libraries" for minor, count in sorted(Counter(minors).items()))
    return f"wheel labelled for any machine, holding aarch64 code, glibc {' and '.join(shares)}" if minors else _PURE


@functools.cache
def _needs_of_source(url: str) -> str:
    """Build it here, with and without a compiler. A build that compiles nothing is the same on every processor."""
    usual = _built_platform(url, {})
    if usual is None:
        sys.exit(f"error: {url.split('/')[-1]} does not build.")
    if usual == "any":
        return "source, pure Python"
    is_optional = _built_platform(url, {"CC": "false", "CXX": "false"}) is not None
    return f"source, {'uses' if is_optional else 'requires'} a C compiler and Python's headers"


def _built_platform(url: str, variables: dict[str, str]) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--use-pep517", "-w", folder]
        subprocess.run([*command, url], env=os.environ | variables, capture_output=True)
        return next((wheel.stem.split("-")[-1] for wheel in Path(folder).glob("*.whl")), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=supported_pythons(), help="default: %(default)s")
    parser.add_argument("--glibc", default="2.35", help="the base image's (default: %(default)s, as in Ubuntu 22.04)")
    options = parser.parse_args()
    if not shutil.which("uv"):
        sys.exit("error: this check resolves with uv. Run `pip install uv`.")
    for python in options.python:
        try:
            packages = resolve(python, options.glibc)
        except subprocess.CalledProcessError:
            sys.exit(f"error: the dependencies do not resolve for Python {python} on aarch64.")
        groups = defaultdict(list)
        for package in packages:
            groups[needs_of(package)].append(f"{package['name']} {package['version']}")
        print(f"Python {python}: {len(packages)} packages")
        for needs, names in sorted(groups.items()):
            print(f"  {needs} ({len(names)}): {', '.join(names)}", flush=True)


if __name__ == "__main__":
    main()
