"""Finds trends across a series of runs."""
