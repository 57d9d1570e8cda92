"""The part of `mindtrain check`'s report that is about the data, or about the prompts."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mindtrain.cli.common import Report

if TYPE_CHECKING:
    from mindtrain.generation.request import Request
    from mindtrain.training.job import Job


def of_data(job: "Job", samples: int) -> Report:
    from mindtrain.data.members import is_sampled, summary_of
    from mindtrain.data.mixing import HeldOut, Mixture
    from mindtrain.training.job import TRAIN

    first = next(iter(job.samplers))
    report: Report = {"rows": job.samplers[first].rows, "seq_length": job.rows.seq_length}
    report |= {"is_estimated": is_sampled(job.datasets[first]), "data": {}, "data_facts": {}, "mix": {}}
    if TRAIN in job.samplers:
        report["steps"] = job.total_steps
    for key in job.samplers:
        dataset = job.datasets[key]
        if isinstance(dataset, HeldOut):
            key, dataset = TRAIN, dataset.rest
        members = {key: dataset}
        if isinstance(dataset, Mixture):
            members = dataset.loader.datasets
            report["mix"] |= _of_members(dataset) if dataset.source.section.mix else {}
            if held_out := sum(part.size for part in dataset.held_out):
                report["held_out_rows"] = held_out
        for place, each in ({key: dataset} | members).items():
            if summary := summary_of(each):
                report["data"][place] = summary.as_report()
                if place in members:
                    report["data_facts"][place] = list(summary.facts())
    shown = list(_first_rows(job.datasets[first], first, samples))
    return report | {"samples": [text for _, text in shown], "sample_sources": [key for key, _ in shown]}


def _of_members(mixture: Any) -> Report:
    return {
        part.key: {"rows": part.size, "share": count / len(mixture), "passes": count / part.size}
        for part, count in zip(mixture.parts, mixture.counts)
    }


def _first_rows(dataset: Any, key: str, samples: int) -> Iterator[tuple[str, str]]:
    """Each member of a mix is shown, since each may be read in a way of its own."""
    from mindtrain.data.holding_out import Part
    from mindtrain.data.mixing import Mixture

    for part in dataset.parts if isinstance(dataset, Mixture) else [Part(key, dataset, len(dataset))]:
        for place in range(min(samples, part.size, len(part.dataset))):
            yield part.key, part.dataset.show(part.row(place))


def of_request(request: "Request", samples: int) -> Report:
    from mindtrain.data.preview import printable

    tokenizer, shown = request.tokenizer, request.prompts[: max(samples, 0)]
    # A model's config may name an end token that its tokenizer does not have.
    ends = [(token, 0 <= token < len(tokenizer) and tokenizer.decode([token])) for token in sorted(request.end_tokens)]
    return {
        "prompts": len(request.prompts),
        "unread_records": request.unread_records,
        "samples": [printable(tokenizer.decode(prompt.input_ids)) for prompt in shown],
        "end_tokens": [printable(text or f"<id {token}>") for token, text in ends],
    }


def with_questions(job: "Job", report: Report, options: argparse.Namespace, most: int | None, workers: int) -> "Job":
    """Check what the evaluations will ask, and report the metrics' questions. Return the job as it would run."""
    from mindtrain.data.preview import printable
    from mindtrain.generation.evaluating import prepare_answers
    from mindtrain.planning.answering import require_room_to_answer

    if not (evaluation := prepare_answers(job, options.chip, most)):
        return job
    if questions := evaluation.questions:
        asked = of_request(questions.request, options.samples)
        shown = zip(asked.pop("samples"), map(printable, questions.references))
        report["questions"] = asked | {"samples": [{"prompt": prompt, "reference": answer} for prompt, answer in shown]}
    if job.recipe.predicts:
        return evaluation.job
    require_room_to_answer(job, evaluation.job, options.chip, workers, is_strict=True)
    return job


def describe_data(report: Report) -> Iterator[str]:
    if asked := report.get("questions"):
        unread = f", and {asked['unread_records']:,} more. Give --all_records to check those too."
        yield f"Questions to answer: {asked['prompts']:,}{unread * bool(asked['unread_records'])}"
        yield f"End tokens: {', '.join(asked['end_tokens']) or 'none'}"
    if "prompts" in report:
        unread = f", and {report['unread_records']:,} more records. Give --all_records to check those too."
        yield f"Prompts: {report['prompts']:,}{unread * bool(report['unread_records'])}"
        yield f"End tokens: {', '.join(report['end_tokens']) or 'none'}"
    if "rows" not in report:
        return
    from mindtrain.data.mixing import describe_member

    about = "about " * report["is_estimated"]
    steps = f"; {about}{report['steps']:,} steps" if "steps" in report else ""
    yield f"Data: {about}{report['rows']:,} rows of {report['seq_length']} tokens{steps}"
    if "held_out_rows" in report:
        yield f"  train_dataset.validation_split: {about}{report['held_out_rows']:,} rows are held out."
    for key in {**report["data"], **report["mix"]}:
        data, facts = report["data"].get(key), report["data_facts"].get(key)
        is_sample = data is not None and data["share_read"] < 1
        if member := report["mix"].get(key):
            yield f"  {key}: {'about ' * is_sample}{describe_member(**member)}"
        if is_sample and facts is not None:
            yield (
                f"  {key}: only a sample of {data['records']:,} records ({data['share_read']:.1%}) was read. "
                "Give --all_records to read and check them all."
            )
        yield from (f"  {key}: {fact}" for fact in facts or ())


def describe_samples(report: Report) -> Iterator[str]:
    for number, asked in enumerate(report.get("questions", {}).get("samples", ()), 1):
        yield f"Question {number}:\n  {asked['prompt']}\nIts reference answer:\n  {asked['reference']}"
    if "prompts" in report:
        yield from (f"Prompt {number}:\n  {text}" for number, text in enumerate(report["samples"], 1))
        return
    numbers: Counter[str] = Counter()
    for key, text in zip(report.get("sample_sources", ()), report.get("samples", ())):
        numbers[key] += 1
        yield f"Row {numbers[key]}{f' of {key}' * (key in report['mix'])}, with the supervised tokens in [[ ]]:\n{text}"
