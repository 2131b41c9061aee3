"""Parsers of other tools' output. They do no I/O."""
