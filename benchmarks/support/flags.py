from argparse import ArgumentTypeError


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def factor(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)
