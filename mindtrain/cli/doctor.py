"""`mindtrain doctor`: check this machine, and say what to do. It avoids `common`, whose libraries may be broken."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mindtrain.cli.arguments import positive, refuse
from mindtrain.doctor.credentials import without_credentials
from mindtrain.doctor.examination import Examination
from mindtrain.doctor.kernels import TOLERANCES
from mindtrain.errors import InputError

_STATUS_WIDTH, _SUBJECT_WIDTH = 9, 16


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    as_json = "--json" in words
    report: dict[str, Any] = {"ok": False, "errors": [], "notes": [], "findings": []}
    report |= {"versions": {}, "cards": [], "kernels": {}, "environment": {}}
    if as_json:
        parser.error = refuse  # type: ignore[assignment,method-assign]
    try:
        examination = _read_options(parser, words)
    except InputError as error:
        if not as_json:
            raise
        print(json.dumps(report | {"errors": error.problems}, indent=2))
        return error.exit_code

    for made in examination.findings():
        report["findings"].append(finding := without_credentials(asdict(made)))
        if made.status in ("error", "warning"):
            line = f"{finding['subject']}: {finding['found'].removesuffix('.')}. {finding['advice']}".strip()
            report["errors" if made.status == "error" else "notes"].append(line)
        if not as_json:
            print(*_describe_finding(finding), sep="\n", flush=True)
    report |= without_credentials(examination.facts) | {"ok": not report["errors"]}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(*_describe_facts(report), sep="\n", flush=True)
        for problem in report["errors"]:
            print(f"error: {problem}", file=sys.stderr)
    return 0 if report["ok"] else 1


def _read_options(parser: argparse.ArgumentParser, words: list[str]) -> Examination:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
    add("--virtual", action="store_true", help="compare the kernels on a virtual card, with no NPU")
    add("--chip", help="the virtual card's chip, as npu-smi names it")
    kernels_help = "compare only these, or none if no name follows: %(choices)s"
    add("--kernels", nargs="*", choices=list(TOLERANCES), metavar="NAME", help=kernels_help)
    limit_help = "for each program that it starts; the kernels have ten times as long (default: %(default)s)"
    add("--time_limit", type=positive, default=120, metavar="SECONDS", help=limit_help)
    options = parser.parse_args(words)
    if options.chip is not None:
        if not options.virtual:
            raise InputError("--chip: it describes virtual cards. Add --virtual, or leave it out.")
        from mindtrain.parallel.cards import chip_family

        chip_family(options.chip)
    names = list(dict.fromkeys(TOLERANCES if options.kernels is None else options.kernels))
    return Examination(options.time_limit, names, options.virtual, options.chip)


def _describe_finding(finding: dict[str, Any]) -> Iterator[str]:
    yield f"{finding['status']:<{_STATUS_WIDTH}}{finding['subject']:<{_SUBJECT_WIDTH}}{finding['found']}"
    indent = " " * (_STATUS_WIDTH + _SUBJECT_WIDTH)
    yield from (f"{indent}| {line}" for line in finding["output"])
    if finding["advice"]:
        yield indent + finding["advice"]


def _describe_facts(report: dict[str, Any]) -> Iterator[str]:
    yield "\nVersions"
    yield from (f"  {name} {version or '(none)'}" for name, version in report["versions"].items())
    yield "\nEnvironment"
    yield from (f"  {name}={value}" for name, value in report["environment"].items())
    yield f"\nErrors: {len(report['errors'])}. Warnings: {len(report['notes'])}."
