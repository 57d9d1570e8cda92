"""The NPUs on the bus, their driver, and the device files through which a process reaches them."""

import contextlib
import grp
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mindtrain.doctor.findings import Finding
from mindtrain.doctor.info_files import stated

_HUAWEI = "0x19e5"
# These are the 910A, the 910B and the A3. Huawei's network cards and bridges share the vendor's number.
_TRAINING_CHIPS = ("0xd801", "0xd802", "0xd803")
_CONTROL_FILES = ("davinci_manager", "devmm_svm", "hisi_hdc")


@dataclass(frozen=True)
class Driver:
    folder: Path
    version: str | None
    npu_smi: str | None
    chips_on_bus: int
    card_files: list[Path]
    control_files: list[Path]

    @property
    def has_npu(self) -> bool:
        return bool(self.chips_on_bus or self.card_files)


def find_driver(root: Path) -> Driver:
    parent = stated("Driver_Install_Path_Param", root / "etc/ascend_install.info") or "/usr/local/Ascend"
    folder = root / parent.lstrip("/") / "driver"
    places = [*map(Path, os.get_exec_path()), root / "usr/local/bin", root / "usr/local/sbin", folder / "tools"]
    return Driver(
        folder=folder,
        version=stated("Version", folder / "version.info"),
        npu_smi=shutil.which("npu-smi", path=os.pathsep.join(map(os.path.abspath, places))),
        chips_on_bus=sum(map(_is_npu, root.glob("sys/bus/pci/devices/*"))),
        card_files=sorted(root.glob("dev/davinci[0-9]*")),
        control_files=[root / "dev" / name for name in _CONTROL_FILES],
    )


def _is_npu(device: Path) -> bool:
    with contextlib.suppress(OSError):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        return vendor == _HUAWEI and model in _TRAINING_CHIPS
    return False


def check_driver(driver: Driver) -> Iterator[Finding]:
    if driver.version:
        yield Finding("Driver", "ok", f"{driver.version} in {driver.folder}")
    elif not driver.has_npu:
        yield Finding("Driver", "note", "Not installed. With no NPU, nothing needs it.")
    elif driver.card_files and os.path.isdir(driver.folder / "lib64"):
        advice = "In a container, mount that file from the host too."
        yield Finding("Driver", "warning", f"{driver.folder}/version.info cannot be read.", advice)
    else:
        advice = "Install Huawei's NPU driver and firmware as root. In a container, mount the host's driver folder."
        yield Finding("Driver", "error", f"This machine has NPUs, but no driver in {driver.folder}.", advice)
    if driver.has_npu:
        yield from _check_device_files(driver)


def _check_device_files(driver: Driver) -> Iterator[Finding]:
    """The files are not opened, because that would claim a card."""
    files = [*driver.card_files, *driver.control_files]
    missing = [str(file) for file in files if not file.exists()] + ["/dev/davinciN"] * (not driver.card_files)
    if missing:
        advice = "Give a container each with --device. On a host, the driver is not loaded: see `dmesg`, and reboot."
        yield Finding("Device files", "error", f"Missing: {', '.join(missing)}.", advice)
    if denied := [file for file in files if file.exists() and not os.access(file, os.R_OK | os.W_OK)]:
        found = f"This user may not open {', '.join(map(str, denied))}."
        # A container may see every card's file, and be allowed only its own.
        has_a_card = set(denied) < set(driver.card_files)
        yield Finding("Device files", "warning" if has_a_card else "error", found, _way_in(denied[0]))
    if not missing and not denied:
        yield Finding("Device files", "ok", f"This user may open all {len(files)}.")


def _way_in(file: Path) -> str:
    number = file.stat().st_gid
    if number in (os.getegid(), *os.getgroups()):
        return "Let the file's group read and write it. Give a container the file with --device, not as a volume."
    name = str(number)
    with contextlib.suppress(KeyError):
        name = grp.getgrgid(number).gr_name
    return f"Run `sudo usermod -aG {name} $USER` and log in again, or start the container with --group-add {number}."
