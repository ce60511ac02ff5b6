"""`cluster=ray`: the same training and prediction, on the workers of a Ray cluster."""
