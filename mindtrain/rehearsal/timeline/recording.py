"""Having a dry run save what the timeline reads.

Every dry run lists its launches, with their streams and events, but without their shapes. Those are in the back end's
final graphs, which MindSpore saves only on request, and then along with much else.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

FINAL_GRAPHS = "graph_build_*.ir"
ORDER = "execute_order/execute_order.csv"
COMMUNICATION = "execute_order/comm_execute_order.csv"
_BY_PRODUCTS = ("*.pb", "Ascend_somas_*", "actor_set")


def rank_folder(saved_graphs: Path, rank: int, devices: int) -> Path:
    """Return where MindSpore puts a rank's files, when it is told to save graphs in `saved_graphs`."""
    return saved_graphs / f"rank_{rank}" if devices > 1 else saved_graphs


def remove_files(folder: Path, *patterns: str) -> None:
    for file in [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]:
        file.unlink()


@contextlib.contextmanager
def saving_final_graphs(folder: Path) -> Iterator[dict[str, str]]:
    """Yield the environment variables with which a dry run leaves its final graphs, and no others, in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    # No setting turns off the dumps of the runtime's actors, which are the largest. A file in their place does.
    (folder / "actor_set").touch()
    try:
        yield {"MS_DEV_SAVE_GRAPHS": "1", "MS_DEV_DUMP_IR_PASSES": "graph_build", "MS_DEV_DUMP_IR_FORMAT": "2"}
    finally:
        remove_files(folder, *_BY_PRODUCTS)
