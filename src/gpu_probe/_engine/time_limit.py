"""Refuses a burn that the job's time limit would cut short, before any of it is spent."""

from gpu_probe._checks import burn, fabric_load, gpu_burn
from gpu_probe._errors import UsageError
from gpu_probe._records import Manifest
from gpu_probe._system import slurm

FOR_A_RUN, FOR_A_STAGE = 180, 60
"""Seconds to spare for the other checks. A plan keeps more, so that its stage is not refused later."""


def refuse_overrun(manifest: Manifest, spare: float, seconds_left: float | None = None) -> None:
    config = manifest.config
    if not config.duration and config.level != "deep":
        return
    loads = (burn, fabric_load) if config.rehearsal else (burn, fabric_load, gpu_burn)
    needed = sum(load.seconds(config) for load in loads if load.CHECK.name in manifest.checks)
    left = slurm.seconds_left() if needed and seconds_left is None else seconds_left
    if needed and left is not None and needed + spare > left:
        raise UsageError(
            f"the burn takes {needed / 60:.1f} min and the rest up to {spare / 60:g}, but the job's time limit is in "
            f"{max(left, 0) / 60:.1f} min: shorten --duration, or ask Slurm for more with --time"
        )
