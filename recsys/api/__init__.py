"""`fit` and what follows from it: the only place that joins data, training and inference."""
