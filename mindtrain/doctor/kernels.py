"""Comparing the fused kernels with their portable forms, in a child process that has a card."""

import sys
from collections.abc import Sequence
from typing import Any

from mindtrain.doctor import child
from mindtrain.doctor.cards import VISIBLE
from mindtrain.doctor.findings import Finding

_IN_BFLOAT16 = (
    *("attention", "packed_attention", "padded_attention", "prefill_attention", "decode_attention"),
    *("rms_norm", "layer_norm", "swiglu", "gelu", "experts", "loss", "confident_loss"),
)
TOLERANCES = dict.fromkeys(_IN_BFLOAT16, 2e-2) | dict.fromkeys(("rope", "adamw", "dropout", "cache_write"), 1e-4)
PROBE = [sys.executable, "-m", "mindtrain.doctor.kernel_probe"]
_REPORT = "Check that CANN's operator package suits this chip and this CANN. If so, send this as a bug report."


def on_card(names: Sequence[str], number: int, seconds: float) -> child.Outcome:
    return child.run([*PROBE, *names], seconds, {VISIBLE: str(number)})


def on_virtual_card(names: Sequence[str], chip: str | None, seconds: float) -> child.Outcome:
    cards = [sys.executable, "-m", "mindtrain.rehearsal.card", *(["--chip", chip] if chip else [])]
    return child.run([*cards, *PROBE, *names], seconds)


def figures(outcome: child.Outcome) -> dict[str, dict[str, Any]]:
    """Return the relative errors of each kernel that ran to its end."""
    compared = {}
    for name, tolerance in TOLERANCES.items():
        if errors := outcome.records.get(name, {}).get("differences"):
            ok = max(errors) < tolerance
            compared[name] = {"ok": ok, "forward": errors[0], "backward": errors[1:], "tolerance": tolerance}
    return compared


def check_kernels(names: Sequence[str], outcome: child.Outcome, place: str) -> list[Finding]:
    if outcome.records.get("has_fused_kernels") is False:
        return [Finding("Kernels", "note", "A first-generation 910 has no fused kernels to compare.")]
    compared = figures(outcome)
    findings = [_judge(name, compared[name], place) for name in names if name in compared]
    left = [name for name in names if name not in compared]
    if not left and not outcome.failure:
        return findings
    ending, output = f"The comparison on {place} {outcome.failure or 'ended'}", outcome.last_lines
    advice = "--time_limit waits longer, and --kernels chooses fewer." if outcome.timed_out else _REPORT
    if "has_fused_kernels" not in outcome.records:
        advice = advice if outcome.timed_out else "Mend what is named above. Otherwise, send this as a bug report."
        return [Finding("Kernels", "error", f"{ending}, before the first kernel.", advice, output)]
    found = f"{ending}, at {left[0]}." if left else f"{ending}, after the last kernel."
    if left and left[0] in outcome.records:
        # MindSpore gives the reason first, and then its own stack.
        output = child.last_lines(outcome.records[left[0]]["raised"].split("- C++ Call Stack")[0])
        found = f"{left[0]} failed on {place}."
    if left[1:]:
        advice += f" To compare the rest, add --kernels {' '.join(left[1:])}"
    return [*findings, Finding("Kernels", "error", found, advice, output)]


def _judge(name: str, result: dict[str, Any], place: str) -> Finding:
    errors = f"{result['forward']:.1e} forward"
    if result["backward"]:
        errors += f", {max(result['backward']):.1e} backward"
    if result["ok"]:
        return Finding("Kernel", "ok", f"{name} on {place}: relative error {errors}")
    found = f"{name} on {place} differs from its portable form by {errors}; the limit is {result['tolerance']:.0e}."
    return Finding("Kernel", "error", found, f"Do not trust a job that uses it. {_REPORT}")
