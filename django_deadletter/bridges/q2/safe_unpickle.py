"""Reads an unsigned pickle as plain data, without importing or running anything that it names."""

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


class NotPlainData(Exception):
    pass


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Allow only the listed classes. Apart from built-in values, a pickle can use no other."""
        if (module, name) not in _BY_NAME:
            what = "model instance" if name == "model_unpickle" else f"{module}.{name}"
            raise NotPlainData(f"it holds a {what}, which is not plain data")
        return _BY_NAME[module, name]


def read(stored: str | None) -> Any:
    """Return the value in the text of a `PickledObjectField`."""
    try:
        return stored and _DataUnpickler(BytesIO(b64decode(stored))).load()
    except NotPlainData:
        raise
    except Exception as error:
        raise NotPlainData(f"its pickle is damaged ({type(error).__name__})") from None
