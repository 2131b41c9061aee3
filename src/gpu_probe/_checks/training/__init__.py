"""Checks that run in the ranks of one torchrun job."""
