"""Injects known faults into real runs, to show that the probe catches them."""
