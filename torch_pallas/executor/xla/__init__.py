"""Workarounds for what XLA's CPU compiler lacks, does slowly or gets wrong."""
