"""Which jobs a run enqueues, and what is wrong with each. The seed decides all of it."""

import random
from typing import NamedTuple

MAX_ATTEMPTS = 5
CONCURRENCY = 2
SERVICE_CONCURRENCY = 3
# The seconds for which the provider of notices is down, which outlast the attempts, and then up.
DOWN, UP = 3, 9
RATE, PERIOD = 5, 1
# The seconds of a sleep, and of an impatient wait for an event.
NAP = 0.3
# The flaws of a gather's members. Each gather has the first few, and one that gathers has two.
MEMBERS = ["", "", "flaky", "gathers", "skips", "", "broken", "hopeless"]

_OWN_FLAWS = {
    "": 962,
    "flaky": 25,  # Its first attempt fails.
    "broken": 8,  # It dies until it is replayed.
    "hopeless": 2,  # It dies every time.
    "skips": 3,
}
# What becomes of the first request to the provider.
_PROVIDER_FLAWS = {"": 88, "refused": 4, "answer_lost": 4, "request_lost": 4}
_TWO_REQUEST_FLAWS = {"": 50, "refused": 15, "second_refused": 35}
# It fails after its effect, so that another release may get its next attempt.
_LATE_FLAWS = {"": 10, "flaky": 40, "broken": 35, "refused": 5, "answer_lost": 5, "request_lost": 5}
_STEP_FLAWS = {"": 78, "flaky": 15, "broken": 5, "skips": 2}
_SENDER_FLAWS = {"": 50, "late": 50}
_WAITER_FLAWS = {"": 60, "impatient": 25, "flaky": 10, "broken": 5}
# For each task: its share of the jobs, how many come together with one key, and its flaws.
_MIX = {
    "plain": (760, 1, _OWN_FLAWS),
    "atomic": (40, 1, _OWN_FLAWS),
    "ordered": (35, 10, _OWN_FLAWS),
    "limited": (25, 12, _OWN_FLAWS),
    "rated": (15, 16, _OWN_FLAWS),
    "charge": (15, 2, _PROVIDER_FLAWS),
    "mail": (12, 2, _PROVIDER_FLAWS),
    "parcel": (8, 1, _PROVIDER_FLAWS),
    "payout": (6, 1, _PROVIDER_FLAWS),
    "booking": (6, 1, _TWO_REQUEST_FLAWS),
    "transfer": (10, 1, _LATE_FLAWS),
    "notice": (20, 8, {"": 1}),
    "bill": (8, 2, _PROVIDER_FLAWS),
    "stepper": (15, 1, _STEP_FLAWS),
    "sleeper": (10, 1, _STEP_FLAWS),
    "waiter": (28, 4, _WAITER_FLAWS),
    "gatherer": (7, 1, _STEP_FLAWS),
}
# One in so many jobs, and at least one. Each costs several processes, or several leases.
_POISON = {"kills_child": 2500, "hangs": 5000, "kills_worker": 25_000}
_DUPLICATED = ("charge", "mail")


class Item(NamedTuple):
    task: str
    # The piece of work. Duplicates share one.
    ref: int
    key: int
    flaw: str = ""
    seconds: float = 0.0


def make(seed, size):
    dice = random.Random(seed)
    shares = {task: share / together for task, (share, together, _) in _MIX.items()}
    poison = [task for task, one_in in _POISON.items() for _ in range(max(1, size // one_in))]
    items = []
    while len(items) < size:
        task, key = _pick(dice, shares), len(items)
        _, together, flaws = _MIX[task]
        if task in _DUPLICATED:
            item = Item(task, key, key, _pick(dice, flaws), _seconds(dice, task))
            items += [item] * dice.randint(1, 2 * together - 1)
        elif task == "bill":
            # Jobs with one idempotency key, whose `key` is the amount.
            item = Item(task, key, 0, _pick(dice, flaws), _seconds(dice, task))
            items += [item._replace(key=dice.choice([100, 500])) for _ in range(dice.randint(1, 3))]
        elif task == "waiter":
            # A sender comes first, so that no run ends with waiters that have none.
            names = ["sender", *dice.choices(["waiter", "sender"], [4, 1], k=together - 1)]
            for ref, name in enumerate(names, key):
                flaw = _pick(dice, flaws if name == task else _SENDER_FLAWS)
                items.append(Item(name, ref, key, flaw, _seconds(dice, name)))
        elif task == "gatherer":
            members = dice.randint(0, len(MEMBERS))
            items.append(Item(task, key, members, _pick(dice, flaws), _seconds(dice, task)))
        else:
            refs = range(key, key + together)
            items += [Item(task, n, key, _pick(dice, flaws), _seconds(dice, task)) for n in refs]
    del items[size - len(poison) :]
    for number, task in enumerate(poison):
        # Early, because the run would otherwise end by waiting for it.
        place = dice.randrange(len(items) * (number % 4 + 1) // 5 + 1) // 2
        items.insert(place, Item(task, size + number, size + number, task))
    return items


def _pick(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def _seconds(dice, task):
    """Most take no time. The rest give a fault something to land in."""
    if dice.random() < 0.003:
        return 0.4
    return 0.0 if task == "plain" else dice.choice([0.002, 0.005, 0.02])
