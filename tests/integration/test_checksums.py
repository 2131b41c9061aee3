"""A record that was changed after the run is not taken for a reading."""

import random
import re
from pathlib import Path

import pytest
from helpers import probe
from stored_runs import codes, report

from gpu_probe._store import checksums


@pytest.fixture
def path(node):
    assert probe("run", "--level=passive", "--skip=host", "--out=run").returncode == 0
    return next(Path("run").glob("*/node.*.jsonl"))


def test_any_changed_digit_is_an_error_and_other_line_ends_are_not(path):
    content = path.read_bytes()
    digits = [match.start() for match in re.finditer(rb"[1-8]", content)]
    for at in (digits[0], *random.Random(1).sample(digits, 25), digits[-1]):
        path.write_bytes(content[:at] + bytes([content[at] + 1]) + content[at + 1 :])
        assert ("error", "node.records-damaged") in codes(result := report("run")), content[at - 40 : at + 9]
        assert result.verdict == "incomplete"
    for same in (content.replace(b"\n", b"\r\n"), content.rstrip()):
        path.write_bytes(same)
        assert report("run").verdict == "pass"


@pytest.mark.parametrize("order", [(0, 2, 1), (0, 2), (0, 1, 1, 2), (0, 3, 2)])
def test_lines_that_are_moved_lost_repeated_or_stripped_of_their_checksum_are_noticed(order):
    sealer = checksums.Sealer()
    lines = [*(sealer.line(b'{"n":%d}' % n) for n in range(3)), b'{"n":1}\n']
    assert checksums.is_intact(b"".join(lines[:3]))
    content = b"".join(lines[n] for n in order)
    assert not checksums.is_intact(content) and not all(is_right for _, is_right in checksums.checked_lines(content))
