"""The run record: event types and their files."""
