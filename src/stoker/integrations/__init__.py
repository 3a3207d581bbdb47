"""Stoker as a logger of other trainers. Each module needs its trainer to be installed."""
