"""Bounded caches, in memory and on disk. A cache may miss, but is never wrong."""
