"""From a history to findings and a time ledger."""
