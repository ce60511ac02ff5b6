"""The distribution of ids and of vectors between the ranks that hold a sharded table."""
