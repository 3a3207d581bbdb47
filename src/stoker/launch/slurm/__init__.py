"""Submitting runs to Slurm, and seeing them through."""
