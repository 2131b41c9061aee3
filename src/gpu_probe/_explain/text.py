"""Decompresses and decodes a saved file, and recovers the lines that each program printed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from gpu_probe._explain.prefixes import Splitter

_LONGEST_LINE = 2**16
_HEAD_BYTES = 4096
MAX_BYTES = 2 << 30
TOO_LARGE = "it is larger than 2 GiB"
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}

_COLOUR = re.compile(r"(?:\x1b|\^\[|#033|\ufffd)\[[0-?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b]{0,500}\x07|\x1b\(B")
_INVISIBLE = {0: None, 0xFEFF: None, 0x200B: None, 0xA0: " "}
# mpirun tags every write, and nccl-tests prints a row in three.
_MPIRUN_TAG = re.compile(r"\[[\w.@-]{1,100},(\d{1,7})\](?:\[[\w.:-]{1,300}\])?<std(?:out|err)>: ?")


class Line(NamedTuple):
    number: int
    source: str | None
    """The task or host that printed the line, if the lines of several are mixed."""
    text: str
    raw: str
    """The line with its prefixes, which in a kernel log are part of the format."""
    host: str | None = None
    is_journal: bool = False


class _Bytes(io.RawIOBase):
    """A stream whose start can be inspected, even for a pipe. It treats damaged compressed data as the end."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.damage: str | None = None
        self.head, self._count = b"", 0
        while len(self.head) < _HEAD_BYTES and (chunk := self._read(_HEAD_BYTES)):
            self.head += chunk
        self._unread = self.head

    def _read(self, size: int) -> bytes:
        try:
            chunk = b"" if self.damage else bytes(self._source.read1(size))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            self.damage = str(error)
            return b""
        self._count += len(chunk)
        if self._count > MAX_BYTES:  # The size of a pipe or a compressed file is not known in advance.
            self.damage = TOO_LARGE
        return chunk

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._unread[: len(buffer)] or self._read(len(buffer))
        self._unread = self._unread[len(chunk) :]
        buffer[: len(chunk)] = chunk
        return len(chunk)


class Text:
    def __init__(self, source: IO[bytes]) -> None:
        self._layers = [_Bytes(source)]
        for magic, unpack in _DECOMPRESSORS.items():
            if self._layers[0].head.startswith(magic):
                self._layers.append(_Bytes(unpack(io.BufferedReader(self._layers[0]))))

    @property
    def damage(self) -> str | None:
        """Why the file could not be read to its end."""
        return next((layer.damage for layer in self._layers if layer.damage), None)

    def __iter__(self) -> Iterator[Line]:
        stream = self._layers[-1]
        file = io.TextIOWrapper(io.BufferedReader(stream, 2**18), _encoding(stream.head), errors="replace", newline="")
        number, source, splitter = 1, None, Splitter()
        while piece := file.readline(_LONGEST_LINE):
            raw = _plain(piece.rstrip("\r\n"))
            parts = _MPIRUN_TAG.split(raw) if "<std" in raw else [raw]
            # A label stands only at the start of a line, and gpu-burn's records follow a carriage return.
            text, source, host, is_journal = splitter.split(parts[0], source if "proc'd" in raw else None)
            if len(parts) == 1 or text.strip():
                yield Line(number, source, text, raw, host, is_journal)
            for rank, part in zip(parts[1::2], parts[2::2], strict=True):
                text, source, host, is_journal = splitter.split(part, f"task {rank}")
                yield Line(number, source, text, part, host, is_journal)
            if piece.endswith("\n"):
                number, source = number + 1, None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32-le" if head[0] else "utf-32-be"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if head.startswith(codecs.BOM_UTF16_LE) or odd > len(head) / 4 + even:
        return "utf-16-le"
    return "utf-16-be" if head.startswith(codecs.BOM_UTF16_BE) or even > len(head) / 4 + odd else "utf-8"


def _plain(text: str) -> str:
    if "\0" in text or not text.isascii():
        text = text.translate(_INVISIBLE)
    return _COLOUR.sub("", text) if "[" in text or "\x1b" in text else text
