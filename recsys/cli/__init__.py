"""The commands: Hydra configs in, objects of the other packages out."""
