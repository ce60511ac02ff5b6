"""Click models, and the folder they are saved in."""

from recsys.models.click_model import ClickModel, Task
from recsys.models.dcn import DCNv2
from recsys.models.deepfm import DeepFM
from recsys.models.dlrm import DLRM
from recsys.models.named import Features, Inputs, NamedTower
from recsys.models.stored import load_model

__all__ = ["DLRM", "ClickModel", "DCNv2", "DeepFM", "Features", "Inputs", "NamedTower", "Task", "load_model"]
