"""Caches that are freed with the object they describe. Importing this needs no Triton."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

_Result = TypeVar("_Result")
MOST_ENTRIES = 1024


def cached_with_first(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `functools.cache`, but results lie in `caches`, a `defaultdict(dict)` on the first argument."""

    @wraps(function, updated=())
    def cached(owner: Any, *key: Any) -> _Result:
        cache = owner.caches[function]
        if (result := cache.get(key)) is None:
            if len(cache) >= MOST_ENTRIES:
                del cache[next(iter(cache))]
            result = cache[key] = function(owner, *key)
        return result

    return cached
