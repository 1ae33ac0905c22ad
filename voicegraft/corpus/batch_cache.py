"""A cache for values that are cheaper to compute together, which `functools.lru_cache` cannot do."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class BatchCache(Generic[Key, Value]):
    """Keeps the `size` most recently used values, and computes all the missing ones in one call."""

    def __init__(self, compute: Callable[[list[Key]], Iterable[Value]], size: int = 256) -> None:
        self._compute = compute
        self._size = size
        self._values: OrderedDict[Key, Value] = OrderedDict()

    def __contains__(self, key: Key) -> bool:
        return key in self._values

    def fetch(self, keys: Iterable[Key]) -> dict[Key, Value]:
        wanted = list(dict.fromkeys(keys))
        missing = [key for key in wanted if key not in self._values]
        self._values.update(zip(missing, self._compute(missing), strict=True))
        found = {key: self._values[key] for key in wanted}
        for key in wanted:
            self._values.move_to_end(key)
        while len(self._values) > self._size:
            self._values.popitem(last=False)
        return found
