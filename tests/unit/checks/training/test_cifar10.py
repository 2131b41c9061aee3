import os
import pickle
from pathlib import Path

import cifar
import pytest
import torchvision

from gpu_probe._checks.training.workloads import cifar10
from gpu_probe._model.errors import SetupError

ROOT = Path("data")


@pytest.fixture
def download(monkeypatch):
    def fetch(body, manner="whole"):
        with cifar.served(body, manner) as (url, requests):
            monkeypatch.setenv("CIFAR10_URL", f"{url}?token=secret")
            cifar10.fetch(ROOT, seconds=2)
        return requests

    return fetch


def test_it_reads_what_torchvision_reads(download, monkeypatch):
    download(cifar.archive())
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "_check_integrity", lambda self: True)
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "_load_meta", lambda self: None)
    theirs = torchvision.datasets.CIFAR10(str(ROOT))
    for root in (ROOT, ROOT / "cifar-10-batches-py"):
        pixels, labels = cifar10.load(root)
        assert (pixels.shape, labels.tolist()) == ((100, 3, 32, 32), theirs.targets)
        assert (pixels.transpose(0, 2, 3, 1) == theirs.data).all()


def test_what_is_there_is_not_downloaded(download):
    ROOT.mkdir()
    (ROOT / "cifar-10-python.tar.gz").write_bytes(cifar.archive())
    assert download(b"") == download(b"") == []
    assert len(cifar10.load(ROOT)[1]) == 100


@pytest.mark.parametrize(
    ("body", "manner", "says"),
    [
        (cifar.archive(), "breaks off", "stopped after 100 of"),
        (cifar.archive(), "stalls", "within 2 s"),
        (cifar.archive(), "unavailable", "Service Unavailable"),
        (b"<html>Please log in</html>", "whole", "not a complete archive"),
        (cifar.archive()[:-6], "whole", "not a complete archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_download_says_why_and_leaves_nothing(download, body, manner, says):
    with pytest.raises(SetupError, match=says) as caught:
        download(body, manner)
    assert ("secret" in str(caught.value), list(ROOT.iterdir())) == (False, [])


def test_a_half_finished_archive_is_named_kept_and_worked_around(download):
    ROOT.mkdir()
    half = ROOT / "cifar-10-python.tar.gz"
    half.write_bytes(cifar.archive()[:500])
    with pytest.raises(SetupError, match=r"cifar-10-python.tar.gz is half-finished"):
        cifar10.fetch(ROOT, seconds=2)
    download(cifar.archive())
    assert (len(cifar10.load(ROOT)[1]), half.stat().st_size) == (100, 500)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("content", [cifar.batch(3)[:9000], b"", pickle.dumps(Trap())], ids=["cut", "empty", "code"])
def test_a_damaged_batch_is_named_and_runs_no_code(download, content):
    download(cifar.archive(data_batch_3=content))
    with pytest.raises(SetupError, match="data_batch_3 is missing, half-written or damaged"):
        cifar10.load(ROOT)
    assert not Path("sprung").exists()
