"""The shared torch code. It only measures, and knows no thresholds. Only workers and ranks import it."""
