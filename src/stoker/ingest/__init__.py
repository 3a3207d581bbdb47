"""Other people's logs to a history. `docs/logs.md` describes the stages."""
