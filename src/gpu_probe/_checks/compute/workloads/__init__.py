"""The torch code of the compute checks. Only workers import it."""
