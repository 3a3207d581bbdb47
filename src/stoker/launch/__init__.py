"""Starting and watching over jobs."""
