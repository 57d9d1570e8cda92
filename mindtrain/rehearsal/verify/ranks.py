"""Starting a job's ranks on virtual cards, and collecting what they computed."""

import logging
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mindtrain.checkpoint.sources import specs_of
from mindtrain.config.recipe import with_overrides
from mindtrain.errors import MindtrainError
from mindtrain.parallel.slices import Placement, whole
from mindtrain.rehearsal.card.host import Cards, run_on_cards
from mindtrain.rehearsal.rehearse import for_dry_run
from mindtrain.rehearsal.verify import rank_files
from mindtrain.rehearsal.verify.rank_files import Groups, RankRecord, Request
from mindtrain.training.job import Job

logger = logging.getLogger(__name__)

_WORKER = str(Path(__file__).with_name("worker.py"))


@dataclass(frozen=True)
class RankResults:
    placements: dict[str, Placement]
    values: Groups


def run_ranks(
    job: Job,
    cards: Cards,
    folder: Path,
    inputs: Sequence[Groups],
    rates: Sequence[float] = (),
    graphs: Sequence[int] = (),
) -> list[RankResults]:
    """`inputs` has each rank's batches. Only the logs stay in `folder`."""
    ranks = range(job.layout.ranks)
    changes = {"context.max_device_memory": None, "context.jit_config.jit_level": "O0", "auto_tune": False}
    recipe = with_overrides(for_dry_run(job.recipe, folder), changes)
    request = Request(
        recipe=recipe, devices=len(ranks), chip=cards.chip, rows=job.rows, rates=list(rates), graphs=list(graphs)
    )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        files = Path(name)
        (files / rank_files.REQUEST).write_text(request.model_dump_json(by_alias=True), encoding="utf-8")
        weights = {name: [job.weights.read(name, whole(spec.shape))] for name, spec in specs_of(job.meta_model).items()}
        rank_files.save_groups(files / rank_files.WEIGHTS, weights)
        for rank in ranks:
            rank_files.save_groups(rank_files.inputs_of(files, rank), inputs[rank])
        _run(files, len(ranks), cards, folder)
        records = [RankRecord.model_validate_json(rank_files.record_of(files, rank).read_bytes()) for rank in ranks]
        for note in records[0].notes:
            logger.warning(note)
        return [
            RankResults(records[rank].placements, rank_files.load_groups(rank_files.results_of(files, rank)))
            for rank in ranks
        ]


def _run(files: Path, ranks: int, cards: Cards, folder: Path) -> None:
    launcher = ["-m", "mindtrain", "launch", f"--workers={ranks}", f"--log_dir={folder}"] * (ranks > 1)
    log = folder / "verify.log"
    with log.open("w", encoding="utf-8") as output:
        code = run_on_cards([sys.executable, *launcher, _WORKER, str(files)], cards, output)
    if code:
        text = log.read_text(encoding="utf-8", errors="replace")
        # The cards' own account comes first. The ranks that it ends then fail with tracebacks of less use.
        of_cards = re.findall(r"^error: (The job would hang: .*|Rank \d+'s virtual card .*)", text, re.MULTILINE)
        raised = re.findall(r"^\s*([\w.]+(?:Error|Exception): .*)", text, re.MULTILINE)
        cause = [*of_cards, *reversed(raised), f"The ranks ended with code {code}."][0]
        raise MindtrainError(f"{cause} The log is {log}.")
