"""What a run shows: lines, TensorBoard scalars and a picture."""
