"""The engine under every layer: lookups and their gradients, on Triton or on PyTorch."""

from recsys.ops.faults import fault_flag

__all__ = ["fault_flag"]
