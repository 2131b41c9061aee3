"""Checks that read the state of the GPUs, the NICs and the host. They put no load on the GPUs."""
