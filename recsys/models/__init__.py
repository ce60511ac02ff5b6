"""Click models, and the folder they are saved in."""

from recsys.models.click_model import ClickModel, Features, Inputs, NamedTower, Task
from recsys.models.stored import load_model
from recsys.models.towers import DLRM, DCNv2, DeepFM

__all__ = ["DLRM", "ClickModel", "DCNv2", "DeepFM", "Features", "Inputs", "NamedTower", "Task", "load_model"]
