"""The workspace: a read cache, the JSON API over it, and the pages."""
