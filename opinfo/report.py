"""Results as text."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from opinfo.judge import CRASH, ERROR, MATCH, WRONG, Result
from opinfo.samples import samples

FAILURES = (WRONG, ERROR, CRASH)


def failure(result: Result) -> str:
    job = result.job
    command = (
        f"python -m opinfo --op {job.op} --dtype {job.dtype} --route {job.route} --shapes {job.shapes} "
        f"--provider {job.provider} --target {job.target} --number {job.numbers[0]}{' --kernels' * job.kernels}"
    )
    sample = samples(job.op, job.dtype)[job.numbers[0]]
    return f"\n{result.outcome.upper()}: {result.cause}\n{sample}\n{result.graph}\nRepeat with: {command}\n"


def score(results: Iterable[Result]) -> str:
    return fraction(collections.Counter(result.outcome for result in results))


def fraction(counts: collections.Counter[str]) -> str:
    total = counts[MATCH] + sum(counts[outcome] for outcome in FAILURES)
    wrong = f" ({counts[WRONG]} wrong)" if counts[WRONG] else ""
    return f"{counts[MATCH]}/{total}{wrong}" if total else "-"


def counts(results: Sequence[Result]) -> dict[str, dict[str, collections.Counter[str]]]:
    """How often each outcome occurred, by op and dtype."""
    found: dict[str, dict[str, collections.Counter[str]]] = {}
    for result in sorted(results, key=lambda result: (result.job.op, result.job.dtype, result.outcome)):
        found.setdefault(result.job.op, {}).setdefault(result.job.dtype, collections.Counter())[result.outcome] += 1
    return found


def table(results: Sequence[Result], ops: Sequence[str], dtypes: Sequence[str]) -> str:
    """Matches out of the samples that count, by op and dtype, in Markdown."""
    cells = collections.defaultdict(list)
    for result in results:
        for op in (result.job.op, "all"):
            cells[op, result.job.dtype].append(result)
    rows = [["op", *dtypes], *([f"`{op}`", *(score(cells[op, dtype]) for dtype in dtypes)] for op in ops)]
    rows.append(["all", *(score(cells["all", dtype]) for dtype in dtypes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def summary(results: Sequence[Result]) -> str:
    outcomes = collections.Counter(result.outcome for result in results)
    remarks = collections.Counter(f"{result.job.op}: {remark}" for result in results for remark in result.remarks)
    lines = [f"{remark} in {count} samples" for remark, count in sorted(remarks.items())]
    return "\n".join([*lines, ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())])
