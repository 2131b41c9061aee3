"""The records of a real H100's node stage, which stand in on a machine that has no GPU."""

import functools
import json
from pathlib import Path

RECORDS = Path(__file__).with_name("h100.jsonl")


@functools.cache
def checks() -> frozenset[str]:
    """Returns the checks that were recorded. A check that was added since then is not among them."""
    lines = map(json.loads, RECORDS.read_bytes().splitlines())
    return frozenset(line["check"] for line in lines if "check" in line)
