"""A profiler trace of one more pass of every candidate, for Perfetto or chrome://tracing."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.profiler import profile, record_function

from .timing import Measurement


def trace_events(measurements: Sequence[Measurement], case: str) -> list[Any]:
    with profile(acc_events=True) as profiler:
        for measurement in measurements:
            candidate = measurement.candidate
            with record_function(f"{candidate.name}, {candidate.format_label}, {case}"):
                measurement.run_pass()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return list(json.loads(path.read_bytes())["traceEvents"])
