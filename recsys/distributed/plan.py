"""Where pickled plans of the first release look for their class."""

from recsys.distributed.planner import Plan

__all__ = ["Plan"]
