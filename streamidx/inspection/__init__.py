"""Describing and verifying an index."""
