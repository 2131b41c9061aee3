"""Plans and runs the stages, and writes their records. The supervising process never imports torch or opens NVML."""
