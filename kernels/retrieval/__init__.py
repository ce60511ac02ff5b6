"""Scoring queries against a whole catalogue: the softmax loss and the top k."""
