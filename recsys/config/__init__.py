"""The settings: one typed, frozen tree. Nothing here imports torch, so that `--help` answers at once."""
