"""Gives each speed a key that stays the same whatever the number type, the message size or the number of GPUs."""

import functools
import re

from gpu_probe._model.records import Finding

# By check, the start of each speed's name and what it adds to the check's name. These keys are public.
_SUFFIXES = {
    "burn": {"": ""},
    "memory": {"": ""},
    "gpu-burn": {"": ""},
    "nccl-tests": {"": ""},
    "peer-copies": {"": ""},
    "train": {"": ""},
    "transfer": {"To device": "to-gpu", "To host": "to-host"},
    "node-bandwidth": {"All-reduce": "all-reduce", "Host to": "to-gpus", "All GPUs to": "to-host"},
    "links": {"Slowest rail": "rail", "Rail by": "rail-by-port", "NVLink": "nvlink"},
    "rdma": {"Slowest rail": "rail", "RDMA from host": "host-memory", "RDMA from GPU": "gpu-memory"},
    "all-nodes": {name: name.lower() for name in ("All-reduce", "All-gather", "Reduce-scatter", "All-to-all")},
    "llm": {"one layer": "layer", "training": "tokens"},
}


def key_of(finding: Finding) -> str:
    """Returns a key such as "transfer.to-host", or "" if the finding is not about a speed."""
    return _key(finding.check, finding.speed) if finding.speed else ""


@functools.lru_cache(maxsize=1024)
def _key(check: str, speed: str) -> str:
    known = (suffix for start, suffix in _SUFFIXES.get(check, {}).items() if speed.startswith(start))
    suffix = next(known, "-".join(re.findall(r"\w+", speed.lower())))
    return f"{check}.{suffix}" if suffix else check
