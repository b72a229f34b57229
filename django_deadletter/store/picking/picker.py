"""One worker's claims, with its memory of whose turn it is."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import count, starmap, zip_longest
from operator import attrgetter, itemgetter
from typing import Any

from ...core.records import Claim
from .. import db, transitions
from ..db import Dialect, Prepare
from . import fairness, heads
from .bookmarks import Bookmarks
from .fairness import Place

# A queue that has not been served for so many others' turns counts as never served.
_MOST_QUEUES = 1000
_PLAIN = "SELECT id FROM picked WHERE NOT EXISTS (SELECT 1 FROM picked WHERE fair_digest > '')"


class Picker:
    """Claims jobs. Outside a worker, it compares all queues' jobs by priority and id alone."""

    def __init__(self, for_worker: bool = False) -> None:
        self._for_worker = for_worker
        self.bookmarks = Bookmarks()
        # The number of each queue's latest turn, and its fair key that had the latest turn.
        self._served: dict[str, int] = {}
        self._last_turns: dict[tuple[str, int], str] = {}
        self._turns = count(1)
        # How many fair keys the latest claim had jobs of, and how many jobs with no such key.
        self.fair_keys = self.other_jobs = 0

    def claim(self, worker: str, queues: Collection[str], limit: int, losses: range) -> list[Claim]:
        """Take the next queued jobs whose `shared_losses` is in `losses`, in the order to run."""
        sql, params = db.dialect(), transitions.claim_params(worker) | heads.losses_params(losses)
        served = [{"queue": queue, "turn": turn} for queue, turn in self._served.items()]
        params |= {"limit": limit, "served": db.to_json(served)}
        # Only a plan made for the occasion can use the index of suspects.
        prepare = None if losses.start else Prepare.IF_DEDICATED
        if from_bookmarks := self._for_worker and not losses.start and self.bookmarks.check(queues):
            params["bookmarks"] = db.to_json(self.bookmarks.rows())
        plain, look = _statements(sql, not queues, from_bookmarks)

        # One statement does it all, unless it meets a fair job. It then claims nothing.
        rows = db.queue_rows(queues)
        if not self.fair_keys and (found := db.query(plain, params, rows, prepare)):
            claims = _most_urgent_first(starmap(Claim, found))
            self.bookmarks.note(len(claims), map(attrgetter("queue", "priority", "id"), claims))
        else:
            picked = db.query(look, params, rows, prepare)
            self.bookmarks.note(len(picked), map(itemgetter(1, 2, 0), picked))
            claims = self._claim_in_turns(picked, params)
        return self._alternate_queues(claims)

    def _claim_in_turns(self, picked: Sequence[Any], params: dict[str, Any]) -> list[Claim]:
        by_line: dict[tuple[str, int], list[Place]] = defaultdict(list)
        for job_id, queue, priority, digest in sorted(picked, key=lambda row: (-row[2], row[0])):
            by_line[queue, priority].append(Place(job_id, priority, digest))
        chosen: list[Place] = []
        for line, places in by_line.items():
            own, last_turn = params | {"queue": line[0]}, self._last_turns.pop(line, "")
            places = fairness.in_turns(places, fairness.IN_A_QUEUE, own, last_turn)
            _remember(self._last_turns, line, fairness.last_turn(places) or last_turn)
            chosen += places
        digests = [place.fair_digest for place in chosen]
        self.fair_keys, self.other_jobs = len({*digests} - {None}), digests.count(None)
        if not chosen:
            return []
        sql, ids = db.dialect(), [{"id": place.id} for place in chosen]
        statement = transitions.claim_sql(sql, f"SELECT id FROM {sql.rows(id='bigint')}")
        claims = {row[0]: row for row in db.query(statement, params, ids, Prepare.IF_DEDICATED)}
        return [Claim(*claims[place.id]) for place in chosen]

    def _alternate_queues(self, claims: list[Claim]) -> list[Claim]:
        """Put the claims in the order in which their queues were picked, and note their turns."""
        if not self._for_worker:
            return claims
        queues = [*dict.fromkeys(map(attrgetter("queue"), claims))]
        if len(queues) > 1:
            queues.sort(key=lambda queue: self._served.get(queue, 0))
            by_queue: dict[str, list[Claim]] = {queue: [] for queue in queues}
            for claim in claims:
                by_queue[claim.queue].append(claim)
            claims = [claim for turn in zip_longest(*by_queue.values()) for claim in turn if claim]
            queues.sort(key=lambda queue: len(by_queue[queue]))
        for queue in queues:
            _remember(self._served, queue, next(self._turns))
        return claims


def _remember(latest: dict[Any, Any], name: object, value: object) -> None:
    """Set a value, and forget the one that was set longest ago if there are too many."""
    latest.pop(name, None)
    latest[name] = value
    if len(latest) > _MOST_QUEUES:
        del latest[next(iter(latest))]


def _most_urgent_first(claims: Iterable[Claim]) -> list[Claim]:
    by_id = sorted(claims, key=attrgetter("id"))
    return sorted(by_id, key=attrgetter("priority"), reverse=True)


@cache
def _statements(sql: Dialect, every_queue: bool, from_bookmarks: bool) -> tuple[str, str]:
    """Return the statement that claims the next jobs, and the one that only locks them."""
    tables = heads.picked_tables(sql, every_queue, from_bookmarks)
    plain = f"WITH {tables} {transitions.claim_sql(sql, _PLAIN)}"
    return plain, f"WITH {tables} SELECT * FROM picked"
