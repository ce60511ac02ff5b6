"""Columns that come from elsewhere: side tables, the time, and earlier rows."""
