"""Click models, and the folder they are saved in."""

from recsys.models.click_model import ClickModel
from recsys.models.dcn import DCNv2
from recsys.models.deepfm import DeepFM
from recsys.models.dlrm import DLRM
from recsys.models.storage import load_model

__all__ = ["DLRM", "ClickModel", "DCNv2", "DeepFM", "load_model"]
