"""The torch code of the fabric checks. Only ranks import it."""
