"""Click models, and the folder they are saved in."""

from recsys.models.attention import TargetAttention
from recsys.models.click_model import ClickModel, Features, Inputs, NamedTower
from recsys.models.stored import load_model
from recsys.models.tasks import Task, Tasks
from recsys.models.towers import DLRM, PLE, DCNv2, DeepFM

__all__ = [
    "DLRM",
    "PLE",
    "ClickModel",
    "DCNv2",
    "DeepFM",
    "Features",
    "Inputs",
    "NamedTower",
    "TargetAttention",
    "Task",
    "Tasks",
    "load_model",
]
