"""What the measures of one run share: the server, the flags, fresh sites and the rounds."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .. import peers
from . import databases, environments
from .site import Site

Case = TypeVar("Case")
Figure = TypeVar("Figure")


class Run:
    def __init__(self, server: databases.Database, options: Namespace) -> None:
        self.server = server
        self.options = options
        self._templates: set[str] = set()

    def peers(self, kind: str = "noop") -> list[str]:
        """The chosen queues that are measured with this kind of job."""
        return [name for name in self.options.peers if kind in peers.load(name).JOBS]

    def size(self, usual: int) -> int:
        return self.options.jobs or self.scaled(usual)

    def scaled(self, usual: int) -> int:
        return max(2, round(usual * self.options.scale))

    def python(self, name: str) -> str:
        return environments.python(self.options.environments, name)

    @contextmanager
    def site(self, name: str, database_name: str = "benchmark") -> Iterator[Site]:
        """The queue's site, on a new database with its empty tables."""
        peer = peers.load(name)
        with (
            databases.postgres(self.server, database_name, self._template(name)) as database,
            Site(peer, database, self.python(name)) as site,
        ):
            if hasattr(peer, "serve"):
                peer.serve(site)
            yield site

    def rounds(
        self, cases: Iterable[Case], measure: Callable[[Case], Figure]
    ) -> dict[Case, list[Figure]]:
        """A different case goes first in each round, so that a machine's drift favours none."""
        figures: dict[Case, list[Figure]] = {case: [] for case in cases}
        order = list(figures)
        for turn in range(self.options.rounds):
            for case in order:
                figures[case].append(measure(case))
                print(f"  round {turn + 1}, {case}: {_brief(figures[case][-1])}", file=sys.stderr)
            order = order[1:] + order[:1]
        return figures

    def _template(self, name: str) -> str:
        template, peer = f"empty_{name.replace('-', '_')}", peers.load(name)
        if template not in self._templates:
            databases.query(self.server, f"CREATE DATABASE {template}")
            with Site(peer, {**self.server, "NAME": template}, self.python(name)) as site:
                site.migrate()
                if hasattr(peer, "create_tables"):
                    site.finish(site.call(peer.create_tables))
            self._templates.add(template)
        return template


def _brief(figure: object) -> str:
    if isinstance(figure, dict):
        return ", ".join(f"{name} {_brief(value)}" for name, value in figure.items())
    return f"{figure:,.1f}"
