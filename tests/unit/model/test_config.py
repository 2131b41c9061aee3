import re
from pathlib import Path

import msgspec
import pytest
from helpers import BUILT_IN
from stored_runs import command

from gpu_probe import _checks
from gpu_probe._checks.storage import settings as storage
from gpu_probe._checks.training.llm import readings as llm
from gpu_probe._model.config import Config, Drain, Fabric, Group, Limits, SiteCommand, Spec, Timeouts, Train, Waiver
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import overlay, read_file

TRAINING = "train replay checkpoint"
WITH_RDMA = "peer-copies collectives node-bandwidth framework links rdma all-nodes parallel-groups"
FABRIC = "peer-copies collectives node-bandwidth framework links all-nodes parallel-groups"
CLEAN = (
    '# Zürich\nlevel = "quick"\nskip = ["gpu-burn", "train"]\n[timeouts]\ncheck = 300\n[limits]\nnccl_min_busbw = 400\n'
)
MEANT = Config(
    level="quick", skip=("gpu-burn", "train"), timeouts=Timeouts(check=300), limits=Limits(nccl_min_busbw=400)
)

PASSIVE = "inventory memory-health thermal pcie nvlink network kernel-log host platform drift"


def load(content, name="site.toml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return overlay(Config(), read_file(Path(name)))


SAVED = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "dashes": CLEAN.replace("_", "-"),
    "underscores": CLEAN.replace("-", "_"),
    "one string for a list": CLEAN.replace('["gpu-burn", "train"]', '"gpu-burn, train"'),
    "a quoted number": CLEAN.replace("400", '"400"'),
    **{time: CLEAN.replace("300", f'"{time}"') for time in ("5m", "5 min", "5 minutes", "300s", "300")},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(form):
    assert load(SAVED[form]) == MEANT


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("levle = 'quick'", "did you mean 'level'"),
        ("[limits]\nnccl_busbw = 1", "did you mean 'limits.nccl_min_busbw'"),
        ("level = 'quik'", "did you mean 'quick'"),
        ("level = 'quick'\nLevel = 'deep'", "level is set twice"),
        ("level = quick", "line 1"),
        ("ranks = 0", "ranks: Expected int >= 1"),
        ("limits = 5", "must be a [limits] section"),
        ("duration = '5ms'", "is not a time"),
        ("[limits]\nnccl_min_busbw = nan", "limits.nccl_min_busbw"),
        ("[limits]\nnccl_min_busbw = inf", "limits.nccl_min_busbw"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_names_itself_and_the_cause(content, says):
    with pytest.raises(UsageError, match=rf"site\.toml.*{re.escape(says)}"):
        load(content)


def test_flags_win_over_the_file_key_by_key():
    config = overlay(Config(), {"train": {"lr": 0.5, "epochs": 3}}, {"train": {"epochs": "7"}})
    assert config.train == Train(lr=0.5, epochs=7)


def test_requirements_only_add_up():
    assert overlay(Config(require=("train",)), {"require": "gpu-burn"}, {"require": []}).require == (
        "train",
        "gpu-burn",
    )


def test_a_relative_data_path_starts_from_the_file(tmp_path):
    Path("etc").mkdir()
    assert load("[train]\ndata_path = 'Cifar'", "etc/site.toml").train.data_path == str(tmp_path / "etc/Cifar")


def test_the_template_changes_nothing_and_names_every_setting():
    template = command("template", "config").stdout
    assert load(template) == Config()
    assert load(re.sub(r"^# (\w+ = |\[)", r"\1", template, flags=re.MULTILINE)).waivers
    fields = {
        field.name
        for kind in (
            Config,
            Fabric,
            Group,
            Limits,
            Spec,
            Timeouts,
            Train,
            Drain,
            Waiver,
            SiteCommand,
            storage.Settings,
            storage.Target,
            llm.Settings,
        )
        for field in msgspec.structs.fields(kind)
    } - {"paths"}
    assert set(re.findall(r"^(?:# \[\[?|# |\[)(\w+)(?: = |\]|\.)", template, re.MULTILINE)) == fields


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"level": "passive"}, PASSIVE),
        ({"level": "quick"}, f"{PASSIVE} {' '.join(BUILT_IN)} {FABRIC} {TRAINING} telemetry"),
        ({"level": "quick", "only": "train"}, f"{TRAINING} telemetry"),
        ({"only": "train"}, f"{TRAINING} llm telemetry"),
        ({"level": "quick", "only": "llm"}, "llm telemetry"),
        (
            {},
            f"{PASSIVE} storage {' '.join(BUILT_IN)} nccl-tests gpu-burn {WITH_RDMA} {TRAINING} llm telemetry",
        ),
        ({"level": "quick", "only": "gpu-burn"}, "gpu-burn telemetry"),
        ({"level": "deep", "only": "Fabric"}, f"{WITH_RDMA} fabric-load telemetry"),
        (
            {"level": "quick", "skip": "train,fabric", "require": "gpu-burn"},
            f"{PASSIVE} {' '.join(BUILT_IN)} gpu-burn telemetry",
        ),
    ],
)
def test_which_checks_are_selected(settings, names):
    assert [check.name for check in _checks.select(overlay(Config(), settings))] == names.split()
