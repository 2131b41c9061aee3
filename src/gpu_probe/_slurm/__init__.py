"""Slurm's host lists, environment variables and commands."""
