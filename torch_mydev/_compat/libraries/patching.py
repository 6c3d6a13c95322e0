"""Replacing a method of another library, which a later release of it may lack."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch_mydev import _backend


def wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator. The function takes the stock method, and then that method's arguments.

    If there is no such method, the class can't be made, since it would run wrongly.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        found: Any = getattr(owner, name, None)
        is_property = isinstance(found, functools.cached_property)
        stock = found.func if is_property else found
        if not callable(stock):
            owner.__new__ = staticmethod(lambda *args, **kwargs: refuse(owner, name))  # type: ignore[method-assign]
            return

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        if is_property:
            found.func = method
        else:
            setattr(owner, name, method)

    return install


def refuse(owner: type, missing: str) -> NoReturn:
    library = owner.__module__.partition(".")[0]
    raise RuntimeError(
        f"{_backend.name}: this release of {library} has no {missing}, without which its "
        f"{owner.__name__} would be wrong on the device; install the release that "
        "docs/libraries.md names"
    )
