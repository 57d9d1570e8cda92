"""Whether each card is healthy and free, and whether MindSpore sees it."""

import os
from collections.abc import Iterator

from mindtrain.doctor import child, npu_smi
from mindtrain.doctor.driver import Driver
from mindtrain.doctor.findings import Finding, Status
from mindtrain.doctor.npu_smi import Card

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
_MOST_IDLE_MIB = 5 * 1024
"""The driver itself holds about 3,400 MiB of an idle 910B."""
_CAUSES = {
    "-8020": "Another container holds these cards. Stop it, or give this one other cards.",
    "shared object": "Add the driver's lib64/common and lib64/driver folders to LD_LIBRARY_PATH.",
}


def list_cards(driver: Driver, seconds: float) -> tuple[list[Card], Finding | None]:
    """Return the cards, or else why there are none."""
    if not driver.has_npu:
        advice = "Train with --device_target CPU, run on virtual cards with --virtual, or use `mindtrain rehearse`."
        return [], Finding("Cards", "note", "This machine has no NPU.", advice)
    if not driver.npu_smi:
        found = "npu-smi was not found, so the cards' health and use are unknown."
        return [], Finding("Cards", "warning", found, "It comes with the driver. In a container, mount the host's.")
    outcome = child.run([driver.npu_smi, "info"], seconds)
    if outcome.failure:
        otherwise = "Check the driver and the device files. If they are in order, see `dmesg`, and reboot."
        advice = next((cure for cause, cure in _CAUSES.items() if cause in outcome.output), otherwise)
        return [], Finding("Cards", "error", f"`npu-smi info` {outcome.failure}.", advice, outcome.last_lines)
    if cards := npu_smi.parse(outcome.output):
        return cards, None
    advice = "Read its output yourself, and add it to any bug report."
    return [], Finding("Cards", "warning", "No card was recognised in `npu-smi info`.", advice, outcome.last_lines)


def visible_ids(count: int) -> list[int]:
    """CANN numbers the cards that a process can reach from 0, whatever numbers npu-smi gives them."""
    if VISIBLE not in os.environ:
        return list(range(count))
    words = os.environ[VISIBLE].split(",")
    return [int(word) for word in words if word.strip().isdecimal() and int(word) < count]


def check_cards(cards: list[Card]) -> Iterator[Finding]:
    visible = visible_ids(len(cards))
    if cards and VISIBLE in os.environ and len(set(visible)) != len(os.environ[VISIBLE].split(",")):
        advice = f"Unset it, or list different numbers from 0 to {len(cards) - 1}, with commas between them."
        yield Finding("Cards", "error", f"{VISIBLE} is '{os.environ[VISIBLE]}'.", advice)
    for number, card in enumerate(cards):
        yield _check_card(number, card, number in visible)


def _check_card(number: int, card: Card, is_visible: bool) -> Finding:
    subject, place = f"Card {number}", f"-i {card.npu} -c {card.chip}"
    found = f"{card.name}, health {card.health}, {card.used_mib:,} of {card.total_mib:,} MiB in use"
    avoid = f"leave card {number} out of {VISIBLE}"
    if not is_visible:
        return Finding(subject, "note", f"{found}; not in {VISIBLE}")
    if card.health != "OK":
        status: Status = "warning" if card.health == "Warning" else "error"
        advice = f"`npu-smi info -t health {place}` names the fault. Until it is mended, {avoid}."
        return Finding(subject, status, found, advice)
    if "310" in card.name:
        return Finding(
            subject, "warning", found, "This chip is for inference. mindtrain is written for the 910 series."
        )
    if card.processes:
        return Finding(
            subject, "warning", f"{found} by process {', '.join(card.processes)}", f"Wait for it, or {avoid}."
        )
    if card.used_mib > _MOST_IDLE_MIB:
        advice = f"A job in another container may hold it. Run npu-smi on the host, or {avoid}."
        return Finding(subject, "warning", f"{found} by no process that is seen from here", advice)
    return Finding(subject, "ok", found)


def free_card(cards: list[Card]) -> int | None:
    """Return a card that can be used without disturbing anyone's job."""
    return next((n for n in visible_ids(len(cards)) if _check_card(n, cards[n], True).status == "ok"), None)


def check_count(cards: list[Card], seen: int) -> Finding:
    expected = len(set(visible_ids(len(cards))))
    if seen and seen >= expected:
        return Finding("Cards", "ok", f"MindSpore sees {seen}.")
    found = f"MindSpore sees {seen} of the {expected} that npu-smi lists." if expected else "MindSpore sees none."
    advice = (
        "Mend any fault of CANN or the driver first, and check that the driver's lib64/driver folder is in "
        "LD_LIBRARY_PATH. `GLOG_v=1 python -c 'import mindspore'` shows why the Ascend plugin does not load."
    )
    return Finding("Cards", "warning" if seen else "error", found, advice)
