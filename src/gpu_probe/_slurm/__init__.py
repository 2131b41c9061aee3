"""Reads Slurm's host lists and environment variables, and runs its commands."""
