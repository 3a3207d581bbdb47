"""The reader of console text, one module a stage."""
