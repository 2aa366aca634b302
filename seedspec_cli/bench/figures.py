"""From timed requests to the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seedspec_cli.bench.timing import Sample


@dataclass(frozen=True)
class Run:
    """One server's turn at one concurrency."""

    server: int  # its place among the URLs
    concurrency: int
    seconds: float
    samples: Sequence[Sample]

    @property
    def throughput(self) -> float:
        return sum(sample.completion_tokens for sample in self.samples) / self.seconds


def decode_rate(samples: Sequence[Sample]) -> float | None:
    """Returns one stream's tokens a second after its first, or None if no reply had a
    second token.
    """
    longer = [sample for sample in samples if sample.completion_tokens > 1]
    seconds = sum(sample.later_seconds for sample in longer)
    return sum(sample.completion_tokens - 1 for sample in longer) / seconds if seconds else None


def summarize(runs: Sequence[Run], baseline: Sequence[Run]) -> dict[str, object]:
    """Sums up one server's turns at one concurrency.

    Ratios are to the baseline's turn beside each.
    """
    samples = [sample for run in runs for sample in run.samples]
    accepted = sum(sample.accepted_drafts for sample in samples)
    drafted = accepted + sum(sample.rejected_drafts for sample in samples)
    per_token = [1 / rate for sample in samples if (rate := decode_rate([sample]))]
    first_token = [sample.first_token_seconds for sample in samples]
    return {
        "throughput": _spread([run.throughput for run in runs]),
        "throughput_ratio": _spread(
            [a.throughput / b.throughput for a, b in zip(runs, baseline, strict=True)]
        ),
        **_decoding(runs, baseline),
        "by_task": {
            task: _decoding(runs, baseline, task)
            for task in dict.fromkeys(sample.task for sample in samples)
        },
        "prefill_rate": sum(sample.prompt_tokens for sample in samples) / sum(first_token),
        "first_token_seconds": _percentiles(first_token),
        "seconds_per_token": _percentiles(per_token),
        "acceptance": accepted / drafted if drafted else None,
    }


def _decoding(
    runs: Sequence[Run], baseline: Sequence[Run], task: str | None = None
) -> dict[str, object]:
    def rate(run: Run) -> float | None:
        return decode_rate([sample for sample in run.samples if task in (None, sample.task)])

    rates = [(rate(a), rate(b)) for a, b in zip(runs, baseline, strict=True)]
    return {
        "decode_rate": _spread([ours for ours, _ in rates if ours]),
        "decode_ratio": _spread([ours / theirs for ours, theirs in rates if ours and theirs]),
    }


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    return (
        {"median": float(np.median(values)), "min": min(values), "max": max(values)}
        if values
        else None
    )


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    return {f"p{p}": float(np.percentile(values, p)) for p in (50, 90, 99)} if values else None
