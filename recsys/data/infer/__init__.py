"""Each column's role, from the settings and from samples of its values."""
