"""Where a message stands in its stream, and whether it may have been delivered before."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import quote

from ...payloads.redaction import Redactor


class Position(NamedTuple):
    # The source and the partition, as "source/partition".
    partition_path: str
    offset: str

    @classmethod
    def of(cls, source: object, partition: object, offset: object) -> Self:
        partition_path = _partition_path(_text("source", source), _text("partition", partition))
        return cls(partition_path, _text("offset", offset))


def _text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, int | str | bytes):
        raise TypeError(f"`{name}` has to be an integer or text, not {type(value)}.")
    if value in ("", b""):
        raise ValueError(f"`{name}` is empty, so unrelated messages would count as one.")
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


@lru_cache(1000)
def _partition_path(source: str, partition: str) -> str:
    if Redactor().text(source) != source:
        raise ValueError("`source` seems to hold a secret. It is shown, so give a plain name.")
    return "/".join(quote(part, safe=":", errors="surrogatepass") for part in (source, partition))


@dataclass
class RedeliveryTracker:
    """
    Chooses the messages that get a row before they run, so that a crash is counted.

    A message that has killed a consumer comes again: as the first that a process sees of its
    partition, behind others that were not committed either, or after later ones.
    """

    _furthest: tuple[tuple[int, str], ...] = ()
    # How many of the next messages get a row, whatever their offset.
    _left_to_record: int = 1

    def note_redelivery(self) -> None:
        """Note a message that already has a row. The run of rows thus doubles with each crash."""
        self._left_to_record += 1

    def may_be_redelivery(self, offset: str) -> bool:
        # The rank orders numbers, Redis's "1700000000000-12" and PostgreSQL's "16/B374D848".
        rank = tuple((len(part), part) for part in re.findall(r"\w+", offset))
        is_possible = self._left_to_record > 0 or rank <= self._furthest
        self._furthest = max(rank, self._furthest)
        self._left_to_record = max(self._left_to_record - 1, 0)
        return is_possible


@lru_cache(10_000)
def tracker_for(task: str, partition_path: str) -> RedeliveryTracker:
    return RedeliveryTracker()


os.register_at_fork(after_in_child=tracker_for.cache_clear)
