"""The training loop and its step, with checkpoints and reporting."""
