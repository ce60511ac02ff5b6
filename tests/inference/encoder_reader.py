"""docs/encoder.md in plain Python, for typed values, stored histories, and times that are numbers."""

import json
import math
import re
import struct
import unicodedata
from bisect import bisect_left
from datetime import UTC, datetime
from decimal import Decimal

from safetensors.numpy import load_file

WORD = 2**64
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
MOMENT = r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(\.\d+)?(Z|[-+]\d\d:\d\d)?"


def float32(number):
    return math.nan if number is None else struct.unpack("f", struct.pack("f", number))[0]


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) % WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def spell(value):
    text = unicodedata.normalize("NFD", "" if value is None else str(value)).strip()
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    if re.fullmatch(r"-?\d(\.\d+[eE]\+?|[eE]\+)\d\d?", text) and Decimal(text) == int(Decimal(text)):
        return str(int(Decimal(text)))
    if moment := re.fullmatch(MOMENT, text):
        utc = datetime.fromisoformat(moment[1] + (moment[3] or "Z")).astimezone(UTC).replace(tzinfo=None)
        return f"{utc}{(moment[2] or '').rstrip('0').rstrip('.')}".removesuffix(" 00:00:00")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def hash_id(value):
    data = spell(value).encode()
    state = len(data) * 0xD6E8FEB86659FD93 % WORD
    for start in range(0, max(len(data), 1), 8):
        state = mix(state ^ int.from_bytes(data[start : start + 8], "little"))
    return state


def position(keys, key):
    at = bisect_left(keys, key)
    return at if keys[at : at + 1] == [key] else len(keys)


class Reader:
    def __init__(self, folder):
        stored = json.loads((folder / "encoder.json").read_text())
        assert (stored["format_version"], stored["schema"]["id_rules"]) == (2, 2)
        self.schema, self.tables = stored["schema"], stored["tables"]
        self.arrays = {
            name: array.tolist() for name, array in load_file(folder / "encoder.safetensors").items()
        }

    def encode(self, rows):
        dense, bags = zip(*map(self.encode_row, rows), strict=True)
        features = list(zip(*bags, strict=True))
        ids, weights = (
            [entry[part] for feature in features for bag in feature for entry in bag] for part in (0, 1)
        )
        return list(dense), ids, [list(map(len, feature)) for feature in features], weights

    def encode_row(self, raw):
        row = self.read_cells(raw)
        self.join(row)
        names = [*self.schema["dense"], *self.derive(row)]
        numbers = [row[name] for name in names] + [
            x for name in sorted(self.field("vectors")) for x in row[name]
        ]
        scalings = [self.arrays[f"dense_{part}"] for part in ("mean", "scale", "low", "high")]
        dense = [
            0 if math.isnan(x) else min(max((math.copysign(math.log1p(abs(x)), x) - mean) / scale, low), high)
            for x, mean, scale, low, high in zip(numbers, *scalings, strict=True)
        ]
        bags = []
        for table in self.tables:
            for column in table["columns"]:
                values = row[column] if isinstance(row[column], list) else [row[column]]
                weights = row.get(f" {column} weights", [1] * len(values))
                bags.append(
                    [
                        (self.look_up(table, value), weight)
                        for value, weight in zip(values, weights, strict=True)
                    ]
                )
        return dense, bags

    def field(self, name):
        return self.schema.get(name, [])

    def read_cells(self, raw):
        row = {name: float32(raw[name]) for name in self.field("dense") if name in raw}
        row |= {
            name: hash_id(raw[name]) for name in self.field("categorical") + self.field("keys") if name in raw
        }
        for name in filter(raw.__contains__, self.field("lists")):
            items = (
                raw[name].split(self.schema["list_separator"])
                if isinstance(raw[name], str)
                else raw[name] or []
            )
            row[name] = [hash_id(item) for item in items if spell(item)]
            if weights := self.schema["list_weights"].get(name):
                row[f" {name} weights"] = [
                    float32(w) for w, item in zip(raw[weights], items, strict=True) if spell(item)
                ]
        for name in filter(raw.__contains__, self.field("vectors")):
            row[name] = list(map(float32, raw[name] or [None] * self.schema["vectors"][name]))
        if time := self.field("time"):
            by_size = ["s", "ms", "us", "ns"][sum(raw[time] >= 10**power for power in (11, 14, 17))]
            row[" time"] = raw[time] * NANOSECONDS[self.schema["time_unit"].replace("auto", by_size)]
        return row

    def join(self, row):
        for index, table in enumerate(self.field("side_tables")):
            at = position(self.arrays[f"side/{index}/keys"], row[table["key"]])
            for name in {*table["columns"], *(f" {column} weights" for column in table["columns"])} - {*row}:
                values, lengths = (
                    self.arrays.get(f"side/{index}/{part}.{name}") for part in ("values", "lengths")
                )
                if values is not None:
                    row[name] = values[at] if lengths is None else values[sum(lengths[:at]) :][: lengths[at]]

    def derive(self, row):
        """Returns the names of those that are dense values."""
        if time := self.field("time"):
            seconds = row[" time"] // 10**9
            row |= {f"{time}_hour": seconds // 3600 % 24, f"{time}_weekday": (seconds // 86400 + 3) % 7}
        for history in self.field("histories"):
            name, (line, first, stop) = history["name"], self.events(row, **history)
            events = range(first, stop)[-history["length"] :]
            row[name] = [line["items"][at] for at in events]
            row[f"{name}_age"] = [float32((row[" time"] - line["times"][at]) / 10**9) for at in events]
            for column, label in enumerate(history["outcomes"]):
                row[f"{name}_{label}"] = [line["values"][at][column] for at in events]
        lists = [name for name, _ in self.field("sequences")] + [
            history["name"] for history in self.field("histories")
        ]
        dense = {f"{name}_length": len(row[name]) for name in lists}
        rated = list(dict.fromkeys(label for rate in self.field("rates") for label in rate["of"]))
        kinds = dict(zip(self.field("labels"), self.field("label_kinds"), strict=True))
        for rate in self.field("rates"):
            keyed, overall = self.totals(row, **rate), self.totals(row, **rate | {"name": "", "by": []})
            unit = 2**20 if self.schema["weighted_rates"] else 1
            dense[f"{rate['name']}_count"] = float32(keyed[0] / unit)
            for at, label in enumerate(rate["of"], 1):
                n, s, place = keyed[at] / unit, keyed[at + len(rate["of"])] / 2**20, 1 + rated.index(label)
                e = n * overall[place + len(rated)] / 2**20 / (overall[place] / unit or 1)
                is_amount = kinds.get(label, "binary").endswith("regression")
                above = (
                    (s - e) / (n + 4)
                    if is_amount
                    else math.log((s + 1) / (n - s + 1) / ((e + 1) / (n - e + 1)))
                )
                dense[f"{rate['name']}_{label}"] = float32(above)
        row |= dense
        return dense

    def events(self, row, name, by, lag_seconds, **_):
        names = [entry["name"] for entry in self.field("histories") + self.field("rates")]
        index = sorted(names + [""] * bool(self.field("rates"))).index(name)
        line = {
            part: self.arrays[f"past/{index}.{part}"]
            for part in ("keys", "starts", "times", "items", "values")
        }
        key = row[by[0]] if by else 0
        for column in by[1:]:
            key = mix(key) ^ row[column]
        if (at := position(line["keys"], key)) == len(line["keys"]):
            return line, 0, 0
        first, end = line["starts"][at : at + 2]
        if lag_seconds is None:
            cutoff = max(start for start in self.arrays["past/periods"] if start <= row[" time"])
        else:
            cutoff = row[" time"] - round(lag_seconds * 10**9)
        return line, first, bisect_left(line["times"], cutoff, first, end)

    def totals(self, row, **rate):
        line, first, stop = self.events(row, **rate)
        return [
            after - before for before, after in zip(line["values"][first], line["values"][stop], strict=True)
        ]

    def look_up(self, table, value):
        keys = self.arrays[f"{table['name']}.keys"]
        if table["kind"] == "vocabulary":
            return (position(keys, value) + 1) % (len(keys) + 1)
        if table["kind"] == "hash":
            return value % table["num_embeddings"]
        assert table["kind"] == "buckets"
        return 0 if math.isnan(value) else 1 + bisect_left(keys, value)
