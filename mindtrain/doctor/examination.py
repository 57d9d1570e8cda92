"""All the checks in order, from Python down to the kernels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mindtrain.doctor import cards, disk, environment, kernels, software, toolkit
from mindtrain.doctor.driver import check_driver, find_driver
from mindtrain.doctor.findings import Finding
from mindtrain.doctor.npu_smi import Card

ROOT = Path("/")
_KERNELS_TIME_FACTOR = 10


@dataclass
class Examination:
    seconds: float
    """The time limit of each program that is started."""
    kernel_names: Sequence[str]
    virtual: bool = False
    chip: str | None = None
    facts: dict[str, Any] = field(default_factory=dict, init=False)
    """The versions, cards, variables and figures that the checks have gathered."""
    _cards: list[Card] = field(default_factory=list, init=False)
    _seen: int | None = field(default=None, init=False)
    """How many NPUs MindSpore sees, or None if it does not work."""

    def findings(self) -> Iterator[Finding]:
        """Yield each as it is made, so that a slow check does not hold back the others."""
        checks: dict[str, Callable[[], Iterable[Finding]]] = {
            "Python": self._python,
            "MindSpore": self._mindspore,
            "Cards": self._ascend,
            "Disk": lambda: disk.check_disks(ROOT),
            "C++ compiler": lambda: [software.check_compiler(self.seconds)],
            "Environment": self._environment,
            "Kernels": self._kernels,
        }
        for subject, check in checks.items():
            try:
                yield from check()
            except Exception as error:  # The rest of the report matters most on a machine that breaks a check.
                found = f"The check itself failed: {type(error).__name__}: {error}"
                yield Finding(subject, "error", found, "If that names no fault of this machine, report it as a bug.")

    def _python(self) -> Iterator[Finding]:
        yield software.check_python()
        self.facts["versions"] = software.versions()
        yield software.check_libraries(self.facts["versions"])

    def _mindspore(self) -> Iterator[Finding]:
        finding, self._seen = software.check_import(self.seconds)
        yield finding

    def _ascend(self) -> Iterator[Finding]:
        driver = find_driver(ROOT)
        self.facts.setdefault("versions", {}).update(cann=toolkit.cann_version(), driver=driver.version)
        yield from toolkit.check_cann(driver.has_npu)
        yield from check_driver(driver)
        self._cards, why_none = cards.list_cards(driver, self.seconds)
        self.facts["cards"] = [asdict(card) for card in self._cards]
        yield from [why_none] if why_none else cards.check_cards(self._cards)
        if driver.has_npu and self._seen is not None:
            yield cards.check_count(self._cards, self._seen)

    def _environment(self) -> list[Finding]:
        self.facts["environment"] = environment.variables()
        return environment.check_environment()

    def _kernels(self) -> list[Finding]:
        names, seconds = self.kernel_names, self.seconds * _KERNELS_TIME_FACTOR
        if not names:
            return [Finding("Kernels", "note", "Not compared, as asked.")]
        if self._seen is None:
            return [Finding("Kernels", "note", "Not compared, because MindSpore does not work.")]
        if self.virtual:
            outcome, place = kernels.on_virtual_card(names, self.chip, seconds), "a virtual card"
        elif not self._seen:
            return [
                Finding("Kernels", "note", "Not compared, with no card.", "--virtual compares them on a virtual one.")
            ]
        elif (number := cards.free_card(self._cards)) is None:
            found = "Not compared, because no card is known to be healthy and free."
            return [Finding("Kernels", "warning", found, "Run this again when npu-smi shows one.")]
        else:
            outcome, place = kernels.on_card(names, number, seconds), f"card {number}"
        self.facts["kernels"] = kernels.figures(outcome)
        return kernels.check_kernels(names, outcome, place)
