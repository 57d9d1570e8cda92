"""Whether CANN is installed, set up in this shell, and of a release that MindSpore accepts."""

import os
from collections.abc import Iterator
from pathlib import Path

from mindtrain import cann
from mindtrain.doctor.findings import Finding, Status
from mindtrain.doctor.info_files import stated
from mindtrain.errors import MindtrainError
from mindtrain.versions import CANN, CANN_ACCEPTED, MINDSPORE

# MindSpore looks for these parts in the variables that set_env.sh extends.
_SET_BY_SCRIPT = {
    "LD_LIBRARY_PATH": "/lib64",
    "PYTHONPATH": "opp/built-in/op_impl/ai_core/tbe",
    "ASCEND_OPP_PATH": "/opp",
}
_INSTALL = f"Install CANN {CANN}, with the operator package for your chip, and source its set_env.sh."


def cann_folder() -> Path | None:
    """Return the installation that is set up, or else the one that should be."""
    if cann.is_set_up():
        return Path(os.environ["ASCEND_HOME_PATH"])
    try:
        folder = cann.set_up_script(cann.usual_folders()).parent
    except MindtrainError:
        return None
    return folder / "latest" if os.path.isdir(folder / "latest") else folder


def cann_version() -> str | None:
    if (folder := cann_folder()) is None:
        return None
    # The first file is the one that MindSpore reads.
    return stated("Version", folder / "compiler/version.info", *folder.glob("*-linux/ascend_*_install.info"))


def check_cann(has_npu: bool) -> Iterator[Finding]:
    folder, home = cann_folder(), os.environ.get("ASCEND_HOME_PATH")
    fault: Status = "error" if has_npu else "warning"
    if not cann.is_set_up():
        advice = cann.advice()
        if home:
            yield Finding("CANN", fault, f"ASCEND_HOME_PATH is '{home}', which is not a folder.", advice)
        elif has_npu:
            is_absent = not any(next(each.glob("*/set_env.sh"), None) for each in cann.usual_folders())
            yield Finding("CANN", "error", advice, _INSTALL if is_absent else "")
        else:
            yield Finding("CANN", "note", "Not set up. With no NPU, nothing needs it.", advice if folder else "")
    elif lacking := [name for name, part in _SET_BY_SCRIPT.items() if part not in os.environ.get(name, "")]:
        found = f"ASCEND_HOME_PATH is set, but CANN's folders are not in {' or '.join(lacking)}."
        advice = "Source CANN's set_env.sh again. After that, add to these variables rather than replace them."
        yield Finding("CANN", "warning", found, advice)
    if folder and (has_npu or cann.is_set_up()):
        yield _check_version(folder, fault)


def _check_version(folder: Path, fault: Status) -> Finding:
    if (version := cann_version()) is None:
        found = f"{folder} has no compiler/version.info that states a version."
        return Finding("CANN", "warning", found, f"Check that it is a whole toolkit of CANN {CANN}.")
    found, release = f"{version} in {folder}", ".".join(version.split(".")[:2])
    if release == CANN:
        return Finding("CANN", "ok", found)
    if release in CANN_ACCEPTED:
        advice = f"MindSpore {MINDSPORE} accepts it, but is built with {CANN}. If an operator fails, install that."
        return Finding("CANN", "warning", found, advice)
    return Finding(
        "CANN", fault, f"{found}, but MindSpore {MINDSPORE} accepts only {', '.join(CANN_ACCEPTED)}.", _INSTALL
    )
