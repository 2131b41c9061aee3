"""Renders the report as one JSON object, with every finding."""

from collections.abc import Iterator

import msgspec

from gpu_probe._model.report import Report

_LONG_LISTS = ("coverage", "findings", "machines", "links")
_AT_ONCE = 16384  # Chunks are large, because the writing thread must wait for the GIL after each one.


def render(report: Report) -> Iterator[bytes]:
    """Writes the long lists with one entry on each line, so that grep works on them."""
    fields = msgspec.structs.asdict(report) | {"run_folder": report.run_folder.encode(errors="replace").decode()}
    yield pretty({name: value for name, value in fields.items() if name not in _LONG_LISTS}).removesuffix(b"\n}\n")
    encoder = msgspec.json.Encoder()
    for name in _LONG_LISTS:
        yield b',\n  "%s": [' % name.encode()
        for first in range(0, len(entries := fields[name]), _AT_ONCE):
            yield b"," * bool(first) + b"\n    "
            yield encoder.encode_lines(entries[first : first + _AT_ONCE])[:-1].replace(b"\n", b",\n    ")
        yield b"\n  ]"
    yield b"\n}\n"


def pretty(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
