"""The options of the subcommands that only read dead letters."""

from argparse import ArgumentParser, Namespace

from ...models import DeadLetter
from ...services import roles
from ...services.verdicts import Letters
from . import _choosing, _filters


def add_arguments(parser: ArgumentParser) -> None:
    # These subcommands decide nothing, so --reason is free to be a filter.
    _filters.add_for_letters(parser, "--reason")
    add_viewer(parser)


def add_viewer(parser: ArgumentParser) -> None:
    about = "show only what this user may view"
    parser.add_argument("--as", dest="username", type=str.strip, help=about)


def viewable(options: Namespace) -> Letters:
    return _choosing.visible(options, DeadLetter.objects.all(), roles.VIEW)


def matching(options: Namespace) -> Letters:
    return _filters.letters(options, viewable(options)).order_by("-died_at", "-pk")
