from pathlib import Path

import pytest
from helpers import probe


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("run --only matmull", "did you mean 'matmul'"),
        ("run --skip fabrik", "did you mean 'fabric'"),
        ("run --require fabric", "by name"),
        ("run --skip matmul --require matmul", "both required and skipped"),
        ("run --level passive --only gpu-burn", "never loads the GPUs"),
        ("train --level passive", "no check of the train stage"),
        ("run --dev cpu", "unrecognized arguments"),
        ("run --batch_size 1", "train.batch_size"),
        ("run --config absent.toml", "absent.toml: No such file"),
        ("run --out /proc/nope", "cannot write the run folder"),
        ("plan --nodes gpu[1-", "cannot read the node list"),
        ("report absent", "no such folder"),
        ("report .", "no manifest.json"),
    ],
)
def test_a_wrong_command_line_exits_2_before_anything_starts(arguments, says):
    result = probe(*arguments.split())
    assert (result.returncode, result.stdout, list(Path().iterdir())) == (2, "", [])
    assert says in result.stderr
