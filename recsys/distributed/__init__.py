"""Where tables live when there are several ranks, and the collectives between those."""

from recsys.distributed.ddp import data_parallel
from recsys.distributed.planner import Plan, plan_sharding

__all__ = ["Plan", "data_parallel", "plan_sharding"]
