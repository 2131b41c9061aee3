"""The torch code of the training checks. Only ranks import it."""
