"""Reading an unsigned pickle as data. Nothing that it names is imported or run."""

import pickle
from base64 import b64decode
from collections import OrderedDict
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from io import BytesIO
from typing import Any
from uuid import UUID

_VALUES = (OrderedDict, date, datetime, time, timedelta, timezone, Decimal, UUID)
_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in _VALUES}


class NotPlain(Exception):
    pass


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Besides the built-in values, a pickle can only reach what this returns."""
        if (module, name) not in _BY_NAME:
            what = "model instance" if name == "model_unpickle" else f"{module}.{name}"
            raise NotPlain(f"it holds a {what}, which is not plain data")
        return _BY_NAME[module, name]


def read(stored: str | None) -> Any:
    """The text of a `PickledObjectField`."""
    try:
        return stored and _Reader(BytesIO(b64decode(stored))).load()
    except NotPlain:
        raise
    except Exception as error:
        raise NotPlain(f"its pickle is damaged ({type(error).__name__})") from None
