"""Tells whether a GPU cluster is fit to train on.

The interface is the command line, the stored formats, `gpu_probe.api` and `gpu_probe.device`.
Names that start with an underscore are private.
"""

__version__ = "0.2.0"
