"""Who meets whom in the fabric stage, and what follows from the results. Pure functions."""
