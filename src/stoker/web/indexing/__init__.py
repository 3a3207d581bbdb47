"""Filling the cache from runs and logs, in processes of its own."""
