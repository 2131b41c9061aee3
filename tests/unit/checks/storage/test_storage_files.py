"""The checkpoint's files, the folder that holds them, the size of the test, and fio's output."""

import errno
import fcntl
import itertools
import json
import os
import time
from pathlib import Path

import pytest
from helpers import DATA, config
from stored_runs import command

from gpu_probe._checks.storage import file_io, fio_jobs, own_folder, rendezvous, settings
from gpu_probe._model.config import Config

RUN, OTHER_RUN = "a" * 16, "b" * 16
SIZE = (4 << 20) + 8192
NO_SUCH_PID = (1 << 22) + 1


def checkpoint(seed="one"):
    return file_io.Checkpoint(Path(), "node", seed, lambda: None)


def verified(sizes, seed="one", limit=60):
    back, _ = checkpoint(seed).verify(sizes, limit)
    return back.result, back.bad_files


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[:-4096],
        lambda data: data[: 4 << 20] + data[:8192],
        lambda data: data[:4096] + bytes(4096) + data[8192:],
        lambda data: Path("checkpoint-0").read_bytes(),
    ],
    ids=["last bit", "cut short", "repeated block", "hole", "other file"],
)
def test_any_change_to_a_file_is_seen(damage):
    sizes = checkpoint().write(2, SIZE, 60).sizes
    assert (sizes, verified(sizes)) == ([SIZE] * 2, ("intact", 0))
    Path("checkpoint-1").write_bytes(damage(Path("checkpoint-1").read_bytes()))
    assert verified(sizes) == ("wrong", 1)


def test_an_old_a_missing_or_an_unread_checkpoint_is_not_intact():
    sizes = checkpoint().write(2, 8192, 60).sizes
    assert verified(sizes, seed="next") == ("wrong", 2)
    with pytest.raises(file_io.OutOfTime):
        verified(sizes, limit=-1)
    Path("checkpoint-0").unlink()
    assert verified(sizes) == verified(sizes, limit=-1) == ("missing", 1)


def test_writing_stops_when_the_time_is_up():
    assert checkpoint().write(1, SIZE, 0).sizes == [4 << 20]


def test_a_file_system_that_refuses_direct_calls_is_not_at_fault(monkeypatch):
    def refusing(call):
        def transfer(descriptor, blocks):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return call(descriptor, blocks)

        return transfer

    for name in ("writev", "readv"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    written = checkpoint().write(2, 8192, 60)
    assert not written.is_direct
    assert verified(written.sizes) == ("intact", 0)


@pytest.fixture
def leftover(tmp_path):
    """Makes the folder of a killed run. Its owner differs from this process only by the given fields."""

    def make(**owner):
        with own_folder.created(tmp_path, "node", RUN) as folder:
            live = json.loads((folder / "owner").read_text())
        folder.mkdir(parents=True)
        (folder / "owner").write_text(json.dumps(live | owner))
        (folder / "checkpoint-0").touch()
        return folder

    return make


def clean(path, days=0):
    for folder in own_folder.node_folders(path):
        own_folder.remove_leftovers(folder, OTHER_RUN, time.time() + 86400 * days)


@pytest.mark.parametrize(
    ("owner", "days", "is_removed"),
    [
        pytest.param({}, 0, True, id="free lock"),
        pytest.param({"pid_namespace": 1}, 0, True, id="free lock of another container"),
        pytest.param({"locked_on": None, "pid": NO_SUCH_PID}, 0, True, id="no locks, ended"),
        pytest.param({"locked_on": None}, 2, False, id="no locks, running"),
        pytest.param({"locked_on": -1}, 0, False, id="lock on another mount"),
        pytest.param({"locked_on": -1, "pid_namespace": 1, "pid": NO_SUCH_PID}, 0, False, id="in another container"),
        pytest.param({"boot": "other", "pid": NO_SUCH_PID}, 0, False, id="another machine"),
        pytest.param({"boot": "other"}, 2, True, id="another machine, long ago"),
        pytest.param({"pid": 0}, 0, False, id="damaged"),
    ],
)
def test_a_folder_is_removed_only_if_its_run_has_ended(tmp_path, leftover, owner, days, is_removed):
    folder = leftover(**owner)
    clean(tmp_path, days)
    assert (folder / "checkpoint-0").exists() != is_removed
    assert own_folder.root_in(tmp_path).exists() != is_removed


def test_a_concurrent_run_on_the_same_node_keeps_its_files(tmp_path):
    with own_folder.created(tmp_path, "../node", RUN) as folder:
        (folder / "checkpoint-0").touch()
        with own_folder.created(tmp_path, "../node", OTHER_RUN):
            clean(tmp_path, days=2)
        assert (folder / "checkpoint-0").exists()
        assert folder.resolve().parents[1] == own_folder.root_in(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == []


@pytest.mark.parametrize("calls_before", range(6))
@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_a_signal_during_the_removal_leaves_nothing(tmp_path, monkeypatch, calls_before, ending):
    calls = itertools.count()

    def interrupted_once(remove):
        def call(path, **options):
            if next(calls) == calls_before:
                raise ending
            remove(path, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("unlink", "rmdir"):
            patch.setattr(Path, name, interrupted_once(getattr(Path, name)))
        with pytest.raises(ending), own_folder.created(tmp_path, "node", RUN) as folder:
            (folder / "checkpoint-0").touch()
            (folder / "small-0").touch()
    assert list(tmp_path.iterdir()) == []


def test_what_the_check_did_not_write_stays(tmp_path, leftover):
    folder = leftover()
    Path("precious").mkdir()
    kept = [folder / "notes", folder.parent / "checkpoint-0", Path("precious/checkpoint-0")]
    for path in kept:
        path.touch()
    (folder / "small-1").symlink_to(kept[-1].resolve())
    folder.with_name("c" * 16).symlink_to(tmp_path / "precious")
    clean(tmp_path, days=2)
    assert all(path.exists() for path in kept)
    assert [path.name for path in folder.iterdir()] == ["notes"]


def test_a_link_in_place_of_the_folder_is_not_followed(tmp_path):
    Path("elsewhere/node-node").mkdir(parents=True)
    own_folder.root_in(tmp_path).symlink_to("elsewhere")
    with pytest.raises(OSError, match="is a link"), own_folder.created(tmp_path, "node", RUN):
        pass
    assert own_folder.node_folders(tmp_path) == []
    assert list(Path("elsewhere").rglob("*")) == [Path("elsewhere/node-node")]


def test_only_the_latest_run_folders_are_looked_at(tmp_path):
    for name in ("9", "10", "11", "sweep-20260101", "20270101-1", "home"):
        Path(name).mkdir()
    assert [path.name for path in own_folder.latest_runs_beside(tmp_path / "11", 1)] == ["10", "20270101-1"]


@pytest.mark.parametrize("nodes", [1, 2, 9, 17, 255, 257, 1000, 4096])
def test_the_light_test_has_the_same_bounds_at_any_size(nodes):
    plan = settings.plan(Config(), nodes)
    assert nodes * plan.size_bytes <= 64 << 20
    assert nodes * plan.small_files <= 4096
    assert plan.exchanging_nodes <= 256
    assert plan.start_wait + 2 * plan.partner_wait <= 3.5
    assert not plan.uses_fio
    groups = [rendezvous.group_of(number, nodes)[1] for number in range(nodes)]
    assert all(number in group and min(nodes, 4) <= len(group) <= 8 for number, group in enumerate(groups))


@pytest.mark.parametrize(
    "setting",
    [
        'paths = ["data"]',
        'paths = ["/a", "/a/"]',
        'paths = ["/a\\u0000"]',
        'paths = [{ path = "/a", locl = true }]',
        'paths = [{ path = "/a", min_read_iops = nan }]',
        "size_mib = 0",
        "jobs = 1000",
        "sise_mib = 8",
    ],
)
def test_a_bad_setting_is_refused(setting):
    result = command("plan", "--out=run", "--nodes=one", config(f"[checks.storage]\n{setting}"))
    assert result.returncode == 2
    assert "checks.storage" in result.stderr


FIO = (DATA / "fio/read.json").read_text()


@pytest.mark.parametrize("output", [FIO, f"note: the depth is capped at 1\n{FIO}fio: a {{remark}}\n"])
def test_the_output_of_real_fio_is_read(output):
    assert fio_jobs.speed_in("read", output, "", 0) == json.loads(FIO)["jobs"][0]["read"]["bw_bytes"] / 1e9


@pytest.mark.parametrize(
    ("figure", "output", "code"),
    [
        ("read", FIO, 1),
        ("read", FIO[: len(FIO) // 2], 0),
        ("read", "", 0),
        ("read", FIO.replace('"error" : 0', '"error" : 22'), 0),
        ("write", FIO, 0),
        ("write", FIO.replace('"jobname" : "read"', '"jobname" : "write"'), 0),
    ],
    ids=["exit code", "cut short", "empty", "error", "other job", "nothing moved"],
)
def test_no_figure_is_taken_from_a_fio_that_failed(figure, output, code):
    with pytest.raises(fio_jobs.FioError):
        fio_jobs.speed_in(figure, output, "", code)


def test_an_error_of_the_storage_is_not_put_down_to_fio():
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        fio_jobs.speed_in("read", FIO.replace('"error" : 0', f'"error" : {errno.ESTALE}'), "", 1)
