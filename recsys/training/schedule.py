"""The share of the configured learning rates that each step uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up at the start of the run, and a linear decay at the end of every epoch.

    Every epoch that is validated has thus settled, so any of them can be the one that is kept. And no step's
    rate depends on the number of epochs, so a run that is lengthened equals one that was planned so.
    """

    steps_per_epoch: int
    warmup_steps: int
    decay_fraction: float

    def factor(self, step: int) -> float:
        """`step` counts from 0 over the whole run. The factor is never 0, so every row is learnt from."""
        steps_left = self.steps_per_epoch - step % self.steps_per_epoch
        warmup = (step + 1) / (self.warmup_steps + 1)
        decay = steps_left / max(self.decay_fraction * self.steps_per_epoch, 1)
        return min(warmup, 1.0) * min(decay, 1.0)
