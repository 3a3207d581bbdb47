"""Other people's logs, read into the same history as Stoker's own runs."""
