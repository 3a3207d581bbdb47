"""Readers of structured files, one module a format."""
