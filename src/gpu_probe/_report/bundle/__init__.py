"""Packs one node's case for a vendor."""
