"""What `drain` remembers of each node from one run to the next."""

import logging
from pathlib import Path

import msgspec

from gpu_probe._model.records import decoded
from gpu_probe._platform.files import read_regular_file, write_atomic

log = logging.getLogger(__name__)

_MAX_BYTES = 256 << 20


class NodeMemory(msgspec.Struct, frozen=True, omit_defaults=True):
    attempt: str = ""
    """The last run that was counted, so that judging it again does not count it twice."""
    errors: dict[str, int] = {}
    """For each error of that run, in how many runs in a row it has appeared."""
    events: frozenset[str] | None = None
    """The kernel events that have been dealt with. It is None before the first look at the kernel log."""


class _Stored(msgspec.Struct):
    nodes: dict[str, NodeMemory]


class Memory:
    """A file that cannot be used is reported and left alone. It must not keep a failed node from being drained."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.nodes: dict[str, NodeMemory] = {}
        try:
            if path and path.exists() and (content := read_regular_file(path, _MAX_BYTES)):
                self.nodes = decoded(content, _Stored).nodes
        except (OSError, msgspec.ValidationError) as error:
            log.warning("earlier runs are not counted, because %s cannot be read: %s", path, error)
            self._path = None

    @property
    def is_kept(self) -> bool:
        return self._path is not None

    def save(self) -> None:
        try:
            if self._path:
                write_atomic(self._path, msgspec.json.encode(_Stored(self.nodes)))
        except OSError as error:
            log.warning("this run will not be counted, because %s cannot be written: %s", self._path, error.strerror)
