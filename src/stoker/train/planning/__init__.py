"""Sizing a job for hardware that need not be present."""
