"""Tells whether a folder belongs to a container, and so ends with it."""

import os
from pathlib import Path

from gpu_probe._platform import host
from gpu_probe._platform.mounts import mount_of

_VARIABLES = ("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER", "KUBERNETES_SERVICE_HOST", "ENROOT_PID")
_FILES = ("run/.containerenv", ".dockerenv")
_IN_MEMORY = ("tmpfs", "ramfs")


def is_inside() -> bool:
    has_sign = any(map(os.environ.get, _VARIABLES)) or any(host.system_path(name).exists() for name in _FILES)
    return host.in_shipped_image() or has_sign


def will_take_along(folder: Path) -> bool:
    """Returns whether this is a container, and the folder is on its root file system or in memory."""
    if not is_inside():
        return False
    mount = mount_of(folder)
    return not mount or mount.point == "/" or mount.file_system in _IN_MEMORY


def image() -> str:
    """Returns the image that the batch file, Pyxis or Apptainer has named, or an empty string."""
    names = "GPU_PROBE_IMAGE_NAME", "SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_image", "APPTAINER_CONTAINER"
    return next((_text_of(name) for name in names if name in os.environ), "")


def runtime() -> str:
    return _text_of("GPU_PROBE_RUNTIME")


def _text_of(variable: str) -> str:
    return os.environb.get(variable.encode(), b"").decode(errors="replace")
