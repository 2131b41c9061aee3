"""The product's image, built on a Debian base with no registry. This machine's torch and CUDA are mounted into it."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest
from helpers import REPO, TOOLS, git_repository, run

SITE = Path(sysconfig.get_path("purelib"))
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
INSTALLED_BY_THE_IMAGE = (
    "gpu_probe",
    "__editable__",
    "msgspec",
    "clustershell",
    "pynvml",
    "nvidia_ml_py",
    "psutil",
    "pip",
)


def checked(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


class Images:
    def __init__(self, folder):
        self.folder = folder
        self.storage = ["--root", folder / "storage", "--runroot", folder / "run"]
        self.commits = {name: git_repository(name, folder / "upstream" / name) for name in ("gpu-burn", "nccl-tests")}

    def buildah(self, *arguments):
        return checked("buildah", *self.storage, *arguments)

    def make_base(self):
        """TEST_BASE_IMAGE names a root file system that base-image.sh has made already."""
        if not (base := os.environ.get("TEST_BASE_IMAGE")):
            checked(TOOLS / "base-image.sh", base := self.folder / "base.tar")
        container = self.buildah("from", "scratch")
        self.buildah("add", container, base, "/")
        site = Path(self.buildah("mount", container), "usr/local/lib/python3.11/dist-packages")
        for entry in SITE.iterdir():
            if not entry.name.lower().startswith((*INSTALLED_BY_THE_IMAGE, "__pycache__")):
                (site / entry.name).symlink_to(entry)
        self.buildah("config", "--env", "PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", container)
        self.buildah("umount", container)
        self.buildah("commit", "--rm", container, "localhost/base")

    def build(self, name, context=REPO):
        cuda = Path("/usr/local/cuda")
        mounts = [
            f"{SITE}:{SITE}",
            f"{cuda.resolve()}:{cuda}",
            f"{CERTIFICATES}:/ca.crt",
            f"{self.folder}/upstream:/upstream",
        ]
        arguments = ["BASE_IMAGE=localhost/base", "CUDA_ARCHITECTURES=90"]
        for tool, commit in self.commits.items():
            prefix = tool.upper().replace("-", "_")
            arguments += [f"{prefix}_URL=/upstream/{tool}", f"{prefix}_COMMIT={commit}"]
        options = [*(f"--volume={mount}:ro" for mount in mounts), *(f"--build-arg={pair}" for pair in arguments)]
        options += ["--isolation=chroot", "--pull-never", "--layers", "--env=PIP_CERT=/ca.crt", f"--tag={name}"]
        return run("buildah", *self.storage, "build", *options, context)

    def podman(self, *arguments, options=()):
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]
        fixed = ["--rm", "--pull=never", "--network=none", "--read-only", f"--volume={SITE}:{SITE}:ro", *limits]
        return run("podman", *self.storage, "--runtime=runc", "run", *fixed, *options, "localhost/probe", *arguments)

    def for_pyxis(self):
        """What stand_ins/pyxis takes for a .sqsh file."""
        image, root = self.folder / "probe.sqsh", self.folder / "root"
        if not image.exists():
            container = self.buildah("from", "--pull-never", "localhost/probe")
            checked("cp", "-a", self.buildah("mount", container), root)
            self.buildah("rm", container)
            template = "{{range .OCIv1.Config.Env}}{{println .}}{{end}}"
            root.with_suffix(".env").write_text(self.buildah("inspect", "--format", template, "localhost/probe"))
            image.write_text(str(root))
        return image

    def for_apptainer(self):
        if (self.folder / "probe").exists():
            return self.folder / "probe"
        self.buildah("push", "localhost/probe", f"docker-archive:{self.folder}/probe.tar")
        env = os.environ | {"APPTAINER_DISABLE_CACHE": "1"}
        checked(
            "apptainer", "build", "--sandbox", self.folder / "probe", f"docker-archive:{self.folder}/probe.tar", env=env
        )
        return self.folder / "probe"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    if "python3.11" not in SITE.parts:
        pytest.skip("needs Python 3.11, as in the Debian base that this machine's torch is mounted into")
    built = Images(tmp_path_factory.mktemp("image"))
    built.make_base()
    result = built.build("localhost/probe")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    yield built
    run("umount", "--recursive", built.folder / "storage/overlay")
    shutil.rmtree(built.folder, ignore_errors=True)
