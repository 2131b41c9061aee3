"""Ends each record with a CRC-32 of its file up to that point, so that a changed byte is not taken for a reading.

The CRC is a running one. So an intact file is verified in one call, and a damaged one line by line.
"""

import io
import re
import zlib
from collections.abc import Iterator

FIELD = "crc32"
_ENDING = re.compile(rb',"crc32":"([0-9a-f]{8})"\}\n')
_ENDING_BYTES = 21


class Sealer:
    """Adds the checksums to the records of one file, in their order."""

    def __init__(self) -> None:
        self._crc = 0

    def line(self, record: bytes) -> bytes:
        body = record.removesuffix(b"}")
        stated = zlib.crc32(body, self._crc)
        ending = b',"crc32":"%08x"}\n' % stated
        self._crc = zlib.crc32(ending, stated)
        return body + ending


def is_intact(content: bytes) -> bool:
    """A file of an earlier release has no checksums, and counts as intact."""
    if ending := _ENDING.fullmatch(content[-_ENDING_BYTES:]):
        return zlib.crc32(memoryview(content)[:-_ENDING_BYTES]) == int(ending[1], 16)
    return b'"crc32"' not in content


def checked_lines(content: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yields each line, and whether it is as it was written. A wrong line does not spoil the lines after it."""
    crc = 0
    for line in io.BytesIO(content):
        whole = line.rstrip() + b"\n"  # Windows' line ends, or a missing last one, are no damage.
        if ending := _ENDING.fullmatch(whole[-_ENDING_BYTES:]):
            stated = int(ending[1], 16)
            yield line, zlib.crc32(whole[:-_ENDING_BYTES], crc) == stated
            crc = zlib.crc32(ending[0], stated)
        else:
            yield line, False
