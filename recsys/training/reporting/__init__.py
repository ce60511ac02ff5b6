"""What a run shows: lines, scalars in TensorBoard and MLflow, and plots."""
