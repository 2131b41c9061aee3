"""The torch code. It measures and sees no thresholds. Only workers and ranks import it."""
