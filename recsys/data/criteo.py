"""Criteo's click-log format: a label, 13 counts and 26 ids on each line."""

from recsys.data.schema import Schema

_COUNTS = tuple(f"I{number}" for number in range(1, 14))
_IDS = tuple(f"C{number}" for number in range(1, 27))

SCHEMA = Schema("label", _COUNTS, _IDS, headerless_columns=("label", *_COUNTS, *_IDS), criteo=True)
ARCHIVE_MEMBERS = ("dac_sample.txt", "train.txt")
