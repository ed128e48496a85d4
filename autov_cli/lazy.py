"""A cached property for objects that several threads use."""

import threading
from functools import cached_property
from typing import Any, Self, TypeVar, overload

T = TypeVar("T")


class lazy(cached_property[T]):
    """Computed once for each instance, under a lock of that instance's own.

    `cached_property` makes all instances share one lock on Python 3.11, and has none after it.
    """

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> T: ...
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Any:
        if instance is None:
            return self
        known: dict[Any, Any] = vars(instance)
        with known.setdefault(f"_{self.attrname}_lock", threading.RLock()):
            if self.attrname not in known:
                known[self.attrname] = self.func(instance)
        return known[self.attrname]
