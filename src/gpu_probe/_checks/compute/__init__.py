"""Checks that load each GPU, and verify its results and its speed."""
