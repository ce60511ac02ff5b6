"""Pooled lookups, their gradients, and the optimizers' updates of rows."""
