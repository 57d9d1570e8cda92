"""Finding CANN's set-up script. As a program, this prints the script's path for a shell to source."""

import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from mindtrain.errors import MindtrainError

# The installer points these at the current version: `cann` in new releases, and the others in older ones.
_CURRENT = ("cann", "ascend-toolkit", "nnae")


def usual_folders() -> list[Path]:
    """A user's own installation, by CANN's installer or by pip, wins over the machine's."""
    own = Path(os.path.expanduser("~/Ascend"))
    return [own, Path(sysconfig.get_path("purelib"), "ascend"), Path("/usr/local/Ascend")]


def is_set_up() -> bool:
    return os.path.isdir(os.environ.get("ASCEND_HOME_PATH", ""))


def set_up_script(folders: Sequence[Path]) -> Path:
    for folder in folders:
        for name in _CURRENT:
            if os.path.isfile(script := folder / name / "set_env.sh"):
                return script
        versions = sorted(filter(os.path.isfile, folder.glob("cann-*/set_env.sh"))) if os.path.isdir(folder) else []
        if len(versions) > 1:
            raise MindtrainError(f"CANN has several versions here. Source one of {', '.join(map(str, versions))}.")
        if versions:
            return versions[0]
    raise MindtrainError(
        f"CANN was not found under {' or '.join(map(str, folders))}. If it is elsewhere, source its set_env.sh first."
    )


def advice() -> str:
    """Return what keeps this process from using CANN, or nothing if it is set up."""
    if is_set_up():
        return ""
    try:
        return f"CANN is installed but not set up. Run `source {set_up_script(usual_folders())}` first."
    except MindtrainError as error:
        return str(error)


if __name__ == "__main__":
    try:
        print(set_up_script([Path(word) for word in sys.argv[1:]] or usual_folders()))
    except MindtrainError as error:
        sys.exit(f"warning: {error}")
