"""Estimates and rankings, held against what others recorded on real chips. See `__main__.py`."""
