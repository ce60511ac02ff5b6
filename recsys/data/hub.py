"""Datasets on the Hugging Face hub, fetched as files so that they are read as local ones are."""

import re
from pathlib import Path

from recsys.data.errors import DataError

PREFIX = "hf://datasets/"
_DATA_SUFFIX = re.compile(
    r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|gz|bz2|zst|lz4|xz|zip|tar|tgz)$", re.IGNORECASE
)


def is_address(location: str) -> bool:
    """`owner/name` counts only if it cannot be a local path, mistyped or not."""
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not _DATA_SUFFIX.search(location)
    return location.startswith(PREFIX) or bool(is_id and not Path(location).parent.exists())


def is_whole_dataset(location: str) -> bool:
    return is_address(location) and not _parse(location)[1]


def fetch(address: str) -> tuple[Path, str]:
    """The dataset's folder in the hub's cache, and the path or glob in it that `address` names."""
    from huggingface_hub import snapshot_download  # Slow to import.

    repository, pattern = _parse(address)
    # The hub's `*` crosses folders, and `**/` there needs at least one.
    wanted = [pattern.replace("**/", "*"), f"{pattern}/*"] if pattern else None
    try:
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=wanted)), pattern
    except Exception as error:  # Its HTTP client, and so the types of its errors, differ between releases.
        cause = " ".join(str(error).split())[:300]
        raise DataError(
            f"{address} is not a local path, and cannot be fetched from the Hugging Face hub: {cause}"
        ) from error


def split_files(address: str) -> dict[str, set[Path]]:
    """The files of a whole dataset's "train", "validation" and "test" splits, going by their names."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    folder = fetch(address)[0].as_posix()
    try:
        splits = DataFilesDict.from_patterns(get_data_patterns(folder), base_path=folder)
    except FileNotFoundError as error:
        raise DataError(f"{address} holds no data files") from error
    return {str(name): {Path(file).resolve() for file in files} for name, files in splits.items()}


def _parse(address: str) -> tuple[str, str]:
    parts = address.removeprefix(PREFIX).strip("/").split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])
