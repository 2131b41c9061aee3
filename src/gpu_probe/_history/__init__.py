"""What a series of runs shows that no single one does."""
