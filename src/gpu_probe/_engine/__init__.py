"""Runs the stages and keeps the run folder. The supervising process never imports torch or opens NVML."""
