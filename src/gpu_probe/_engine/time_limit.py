"""Refuses a burn that the job's time limit would cut short, before any of it is spent."""

from gpu_probe import _checks
from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import Manifest
from gpu_probe._slurm import slurm_env

FOR_A_RUN, FOR_A_STAGE = 180, 60
"""The other checks get this many seconds. A plan reserves more, so that its stage is not refused later."""


def refuse_overrun(manifest: Manifest, spare: float, seconds_left: float | None = None) -> None:
    config = manifest.config
    if not config.duration and config.level != "deep":
        return
    needed = sum(check.load_seconds(config) for check in _checks.planned(manifest))
    left = slurm_env.seconds_left() if needed and seconds_left is None else seconds_left
    if needed and left is not None and needed + spare > left:
        raise UsageError(
            f"the burn takes {needed / 60:.1f} min and the rest up to {spare / 60:g}, but the job's time limit is in "
            f"{max(left, 0) / 60:.1f} min: shorten --duration, or ask Slurm for more with --time"
        )
