"""Ends each record with a CRC-32 of its file up to that point, so that a changed byte is not taken for a reading.

The CRC is a running one. So an intact file is verified in one call, and a damaged one line by line.
"""

import io
import re
import zlib
from collections.abc import Iterator

FIELD = "crc"
_ENDING = re.compile(rb',"crc":"([0-9a-f]{8})"\}\n')
_ENDING_BYTES = 19


class Sealer:
    """Adds the checksums to the records of one file, in their order."""

    def __init__(self) -> None:
        self._crc = 0

    def line(self, record: bytes) -> bytes:
        body = record.removesuffix(b"}")
        stated = zlib.crc32(body, self._crc)
        ending = b',"crc":"%08x"}\n' % stated
        self._crc = zlib.crc32(ending, stated)
        return body + ending


def is_intact(content: bytes) -> bool:
    """A file of an earlier release has no checksums, and counts as intact."""
    if ending := _ENDING.fullmatch(content[-_ENDING_BYTES:]):
        return zlib.crc32(memoryview(content)[:-_ENDING_BYTES]) == int(ending[1], 16)
    return not re.search(rb',\s*"crc":\s*"[0-9a-f]{8}"\s*\}\r?(?:\n|\Z)', content)


def checked_lines(content: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yields each line, and whether it is as it was written. A wrong line does not spoil the lines after it."""
    crc = 0
    for line in io.BytesIO(content.replace(b"\r\n", b"\n")):  # A copy by way of Windows is no damage.
        if not line.strip():
            yield line, True
            continue
        ending = _ENDING.fullmatch(
            whole := line[-_ENDING_BYTES:] if line.endswith(b"\n") else line[1 - _ENDING_BYTES :] + b"\n"
        )
        yield line, bool(ending) and zlib.crc32(line.rstrip(b"\n")[: 1 - _ENDING_BYTES], crc) == int(whole[8:16], 16)
        crc = zlib.crc32(whole, int(ending[1], 16)) if ending else crc
