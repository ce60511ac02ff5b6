"""The stage from id to row: hash maps for raw ids, and the cache of tables that live on the host."""
