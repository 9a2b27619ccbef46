"""What the measuring scripts share."""

import multiprocessing
import re
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def mib(field):
    """Of this process: "VmRSS" is its resident memory, and "VmHWM" the peak of that."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def alone(function, *arguments):
    """In a fresh process, so that its peak memory is its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)
