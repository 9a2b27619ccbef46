"""From measurements to the rows of a report."""

from collections.abc import Sequence
from statistics import fmean, median, quantiles

from .candidate import Batch
from .limit import Limit
from .plan import Case, Plan
from .projection import project
from .report import BenchRow, Phase
from .timing import Measurement
from .weights import expert_parameters


def make_rows(
    plan: Plan,
    limit: Limit,
    case: Case,
    batches: Sequence[Batch],
    measurements: Sequence[Measurement],
) -> list[BenchRow]:
    peer_ms = {
        m.candidate.name: 1e3 * median(m.seconds) for m in measurements if m.candidate.is_peer
    }
    rows = []
    for measurement in measurements:
        candidate = measurement.candidate
        samples = tuple(1e3 * seconds for seconds in measurement.seconds)
        ms = median(samples)
        low, _, high = quantiles(samples, method="inclusive") if samples[1:] else 3 * samples
        flops = 2 * expert_parameters(candidate.weights.problem) * fmean(b.pairs for b in batches)
        bytes_read = candidate.weights.expert_bytes * fmean(b.experts for b in batches)
        in_int8 = "int8" in candidate.activation_formats
        limit_ms = 1e3 * limit.seconds(bytes_read=bytes_read, flops=flops, in_int8=in_int8)
        job = case.projection
        if job and plan.settings.link_speed:
            job = project(job, ms, case.tokens, plan.settings.link_speed)
        row = BenchRow(
            candidate=candidate.name,
            is_peer=candidate.is_peer,
            format=candidate.format_label,
            tokens=case.tokens,
            batch_size=case.batch_size,
            seq_len=case.seq_len,
            balance_ratio=case.balance_ratio,
            ms=ms,
            spread_ms=(high - low) / 2,
            samples_ms=samples,
            tokens_per_s=1e3 * case.tokens * plan.mapping.dp_size / ms,
            tflops=flops / ms / 1e9,
            gbps=bytes_read / ms / 1e6,
            limit_ms=limit_ms,
            share_of_limit=limit_ms / ms,
            peak_memory_bytes=measurement.peak_bytes,
            error=measurement.error,
            phases=_phases(plan, measurement, batches),
            ratios={name: other / ms for name, other in peer_ms.items() if name != candidate.name},
            projection=job,
        )
        rows.append(row)
    return rows


def _phases(plan: Plan, measurement: Measurement, batches: Sequence[Batch]) -> dict[str, Phase]:
    """The mean over the ranks. Waiting for a busier rank counts as dispatch or combine."""
    plan.ranks.barrier()
    passes = 1 if median(measurement.seconds) * len(batches) > plan.settings.max_seconds / 4 else 3
    tries = [measurement.candidate.phases(batches) for _ in range(passes)]
    own = {name: (median(t[name][0] for t in tries), sent) for name, (_, sent) in tries[0].items()}
    by_rank = plan.ranks.gather(own)
    return {
        name: Phase(
            ms=1e3 * fmean(phases[name][0] for phases in by_rank),
            bytes=fmean(phases[name][1] for phases in by_rank),
        )
        for name in by_rank[0]
    }
