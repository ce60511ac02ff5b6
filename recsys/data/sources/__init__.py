"""Where the rows are: files, the hub, memory or a generator."""
