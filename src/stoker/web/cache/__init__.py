"""The disposable read cache: one SQLite file for each run."""
