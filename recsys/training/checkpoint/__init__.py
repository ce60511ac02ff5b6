"""Saving a run under way, and starting from what was saved."""
