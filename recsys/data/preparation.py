"""From a dataset's settings to encoded splits, by way of the cache."""

import json
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from recsys.config.dataset import COLUMN_SETTINGS, ENCODING_SETTINGS, SPLIT_SETTINGS, DatasetSettings
from recsys.data.building import build_entry, read_content, read_summary, records_path
from recsys.data.cache import build_once, cache_root, entry_name, is_complete
from recsys.data.encoder import FeatureEncoder
from recsys.data.errors import DataWarning
from recsys.data.partition import SPLITS
from recsys.data.sources import find_source
from recsys.data.split import Split

# Raise it when the same source and settings would be read, split, encoded or stored differently.
CACHE_VERSION = 3


@dataclass(frozen=True)
class PreparedData:
    """A dataset that is ready to train on.

    Attributes:
        source: "synthetic", or where the rows came from.
        notice: A warning to show prominently, when generated rows stand in for real ones.
        fingerprint: A flat, JSON-able record of the content and settings. It holds no paths, so it is the
            same wherever the files and the cache are.
        summary: The schema as a table to print, followed by any warnings about the columns.
    """

    encoder: FeatureEncoder
    train: Split
    valid: Split
    test: Split
    source: str
    notice: str | None
    fingerprint: dict[str, Any]
    summary: str

    @property
    def table(self) -> str:
        """`summary` without its warnings, which `prepare` has also raised as `DataWarning`."""
        return self.summary.partition("\nwarning: ")[0]

    @property
    def bag_sizes(self) -> dict[str, float]:
        """The mean number of ids in a training row, by feature."""
        return self.train.bag_sizes


def prepare(config: DatasetSettings, *, encoder: FeatureEncoder | None = None) -> PreparedData:
    """Find, split and encode the rows, or reuse an earlier call's work. Processes may call this at once.

    A given `encoder` is used as it is, with its own column roles. Otherwise one is fitted on the training
    split.
    """
    source = find_source(config)
    keys = SPLIT_SETTINGS + ENCODING_SETTINGS + (COLUMN_SETTINGS if config.name == "custom" else ())
    # Through JSON, so that a fingerprint equals its stored copy.
    settings = json.loads(json.dumps({f"dataset.{key}": getattr(config, key) for key in keys}))
    key = [CACHE_VERSION, source.stamps(), settings]
    entry = cache_root(config.cache_dir) / "encoded" / entry_name(key)
    digest = None if encoder is None else encoder.digest()
    # A resumed run brings the encoder that was fitted here, and so finds its rows already encoded.
    if digest is not None and not (is_complete(entry) and read_content(entry)["encoder"] == digest):
        entry = entry.with_name(entry_name([key, digest]))
    build_once(entry, partial(build_entry, source=source, config=config, given=encoder))
    encoder = encoder or FeatureEncoder.load(entry)
    train, valid, test = (Split(records_path(entry, name), encoder.layout) for name in SPLITS)
    fingerprint = settings | read_content(entry)
    summary = read_summary(entry)
    for warning in summary.split("\nwarning: ")[1:]:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return PreparedData(encoder, train, valid, test, source.description, source.notice, fingerprint, summary)
