"""Tells whether a GPU cluster is fit to train on.

The interface is the command line and the stored formats. Names that start with an underscore are private.
"""

__version__ = "0.1.0"
