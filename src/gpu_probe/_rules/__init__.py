"""Rules that several checks share: speeds, votes, error causes and the tables of expected values."""
