"""The engine under every layer: lookups and their gradients, on Triton or on PyTorch."""

from recsys.ops.backends import backend_name
from recsys.ops.faults import fault_flag

__all__ = ["backend_name", "fault_flag"]
