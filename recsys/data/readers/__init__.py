"""From files to Arrow tables."""
