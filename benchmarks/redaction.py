"""What the redactor costs, and whether its time is linear: python benchmarks/redaction.py"""

import random
import time
from functools import partial

from django.conf import settings

from django_deadletter.payloads.redaction import Redactor

FRAME = """\
  File "/srv/shop/.venv/lib/python3.13/site-packages/shop/gateway.py", line 214, in charge
    response = self.session.post(url, json=body, timeout=self.timeout)
"""
TRACEBACK = f"Traceback (most recent call last):\n{FRAME * 12}ValueError: refused order 7\n"
ARGUMENTS = {"order_id": 7, "email": "alex@example.com", "card_token": "tok_9Jm4Hn6Gp1Fr8Ds3Bt5C"}
LEAKY = f"{TRACEBACK}for {ARGUMENTS}\n"
MB = 1_000_000

# Each is repeated, to start a match everywhere or to keep one going for ever.
HOSTILE = [
    *"a4 \n\\\"'@(.-*",
    *("a ", "a=", "a@", "a.", "a%2B", "@1.", "4242 ", "a>", "--a", "--pin ", "eyJ", "sk-", "SG."),
    *("://", "://a:", "://a:b@", ":@", "Bearer ", "Basic a", "token=", "token='", 'token=\\"'),
    *("token=(", "token=[\n", "token>", "token=a;", "Cookie: ", "token=\"token='", "tok_9Jm4H..."),
    *("[redacted]", "-----BEGIN PRIVATE" + " KEY-----", '  File "a", line 1\n    token=a\n'),
]
OPENINGS = ["", "token=", "token='", "token=(", "x://a:", 'pin=1\n  File "a", line 1\n    ']


def seconds(function, repeat=3, number=1):
    """CPU time, which other work on the machine disturbs least."""
    times = []
    for _ in range(repeat):
        start = time.process_time()
        for _ in range(number):
            function()
        times.append((time.process_time() - start) / number)
    return min(times)


def scrub(text, limit=None):
    return Redactor.for_arguments(ARGUMENTS).text(text, limit)


def show(arguments):
    return Redactor.for_arguments(arguments).value(arguments, 65536)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def growth(opening, unit, size):
    small, large = (
        seconds(partial(scrub, opening + unit * (n // len(unit))), repeat=2)
        for n in (size // 10, size)
    )
    return large / small, large / size * MB, opening + unit


def many_secrets(count):
    secrets = [noise(32, seed) for seed in range(count)]
    return seconds(lambda: Redactor(secrets).text(" ".join(secrets)))


def main():
    settings.configure()
    print("For one job, each with a new redactor")
    for label, function in {
        "for_arguments": lambda: Redactor.for_arguments(ARGUMENTS),
        "a key, no secrets": lambda: Redactor.for_arguments({"order_id": 7}).text("order:7"),
        "a key, one secret": lambda: scrub("order:7"),
        "a 2 KB traceback": lambda: scrub(TRACEBACK),
        "the same, with secrets in it": lambda: scrub(LEAKY),
    }.items():
        print(f"  {label:32}{seconds(function, 5, 200) * 1e6:8.0f} µs")

    print("16 MB cut to 64 KiB")
    rows = [{"id": n, "name": "x" * 50} for n in range(220_000)]
    for label, function in {
        "text": partial(scrub, LEAKY * (16 * MB // len(LEAKY)), 65536),
        "value: one string": partial(show, {"body": noise(16 * MB)}),
        "value: 1,000 fields": partial(show, dict.fromkeys(range(1000), noise(16_000))),
        "value: 220,000 rows": partial(show, {"rows": rows}),
        "value: one secret": partial(show, {"token": noise(16 * MB)}),
    }.items():
        print(f"  {label:32}{seconds(function) * 1e3:8.0f} ms")

    print("Time for ten times the input (10 is linear, 100 is quadratic)")
    hostile = [growth(opening, unit, 30_000) for opening in OPENINGS for unit in HOSTILE]
    for label, (ratio, rate, unit) in {
        "tracebacks": growth("", LEAKY, MB),
        f"steepest of {len(hostile)} hostile texts": max(hostile),
        "slowest of them": max(hostile, key=lambda result: result[1]),
    }.items():
        print(f"  {label:32}{ratio:8.1f} x {rate:6.2f} s/MB  {unit[:40]!r}")
    small, large = many_secrets(1000), many_secrets(10_000)
    print(f"  {'10,000 secrets, all echoed':32}{large / small:8.1f} x {large:6.2f} s")


if __name__ == "__main__":
    main()
