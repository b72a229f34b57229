"""Which library an error comes from, and which error that library met first."""

from functools import lru_cache
from pathlib import PurePath
from traceback import walk_tb
from types import FrameType

from django.conf import settings

# A fork that kept the names of its errors.
_FORKS = {"httpx2": "httpx"}


def class_names(value: object) -> frozenset[str]:
    """
    Return names such as "requests.Timeout" and "*.Timeout" for an object's class and its bases.

    The inner modules are left out, because libraries rearrange them. A built-in has no "*" name.
    """
    kind: type = type(value)
    return _names_of(kind)


@lru_cache(1000)
def _names_of(kind: type) -> frozenset[str]:
    names = set()
    for cls in kind.__mro__:
        package = _package(cls.__module__)
        names.add(f"{_FORKS.get(package, package)}.{cls.__name__}")
        if package != "builtins":
            names.add(f"*.{cls.__name__}")
    return frozenset(names)


def cause_of(error: BaseException) -> BaseException | None:
    """
    Return the error that this one was raised `from`, or that its library caught and replaced.

    Any other `__context__` is no cause: a bug in an `except` block is a failure of its own.
    """
    if error.__cause__ is not None:
        return error.__cause__
    handled = error.__context__
    if handled is None or handled.__traceback__ is None:
        return None
    # A traceback starts at the frame that caught the error.
    catcher = handled.__traceback__.tb_frame
    is_replaced = _package_of(catcher) == _package(type(error).__module__)
    return handled if is_replaced and _is_in_library(catcher) else None


def raised_in(error: BaseException) -> str:
    """Return the package whose code raised an error, or "" if it was never raised."""
    frames = [frame for frame, _line in walk_tb(error.__traceback__)]
    return _package_of(frames[-1]) if frames else ""


def is_raised_by_its_library(error: BaseException) -> bool:
    return raised_in(error) == _package(type(error).__module__)


def _package_of(frame: FrameType) -> str:
    return _package(frame.f_globals.get("__name__"))


def _is_in_library(frame: FrameType) -> bool:
    """Return whether code is installed, and is no app. A project may be installed too."""
    folders = PurePath(frame.f_code.co_filename).parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return is_installed and _package_of(frame) not in map(_package, settings.INSTALLED_APPS)


def _package(module: object) -> str:
    return str(module).partition(".")[0]
