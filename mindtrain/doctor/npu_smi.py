"""Reading the tables of `npu-smi info`. A chip takes two rows of the first, and a process one row of the second."""

import re
from dataclasses import dataclass, field

_BOARD = re.compile(r"\|\s*(\d+)\s+(\S+)\s*\|\s*([A-Za-z]+)\s*\|")
_CHIP = re.compile(r"\|\s*(\d+)[\s\d]*\|[^|]*\|(.*)")
_PROCESS = re.compile(r"\|\s*(\d+)\s+(\d+)\s*\|\s*(\d+)\s*\|([^|]*)\|")
_USAGE = re.compile(r"(\d+)\s*/\s*(\d+)")


@dataclass
class Card:
    npu: int
    chip: int
    """An A3 board has two chips, and a job takes each as a card."""
    name: str
    health: str
    used_mib: int
    total_mib: int
    processes: list[str] = field(default_factory=list)


def parse(text: str) -> list[Card]:
    chips, _, processes = text.partition("Process id")
    rows = [line.strip() for line in chips.splitlines()]
    cards = {}
    for first, second in zip(rows, rows[1:]):
        if (board := _BOARD.match(first)) and (chip := _CHIP.match(second)):
            # Where a chip has HBM, that is the last column.
            used, total = (_USAGE.findall(chip[2]) or [(0, 0)])[-1]
            card = Card(int(board[1]), int(chip[1]), board[2], board[3], int(used), int(total))
            cards[card.npu, card.chip] = card
    for line in processes.splitlines():
        if (row := _PROCESS.match(line.strip())) and (owner := cards.get((int(row[1]), int(row[2])))):
            owner.processes.append(f"{row[3]} {row[4].strip()}".strip())
    return list(cards.values())
