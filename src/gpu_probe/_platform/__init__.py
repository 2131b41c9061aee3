"""The only doors out: NVML, Slurm, the host and processes."""
