"""Telling from its text whether a PostgreSQL statement can leave state in its session."""

import re

# Each pattern is for text in lower case. Those that are searched for start with plain letters,
# which keeps the search of a long statement quick.
_COMMAND = r"""
    (?: \s | --[^\n]* | /\*.*?\*/ )*+
    (?: set \s++ (?! (?: local | transaction | constraints ) \s )
      | (?: reset | discard | listen | prepare | declare | load | do | call ) \b
      | create \s+ (?: (?: or | replace | global | local ) \s+ )* temp
    )
"""
# A piece of a function's arguments that opens or closes no bracket.
_PLAIN = r"[^()']|'[^']*'"
_FIRST_COMMAND = re.compile(_COMMAND, re.VERBOSE | re.DOTALL)
_ANYWHERE = [
    re.compile(f";{_COMMAND}", re.VERBOSE | re.DOTALL),
    # With `true` as its last argument, the setting ends with the transaction.
    re.compile(rf'set_config"?\s*\((?!(?:{_PLAIN}|\((?:{_PLAIN})*+\))*,\s*true\s*\))'),
    re.compile(r'advisory_lock(?:_shared)?"?\s*\('),
    re.compile(r"into\s+temp(?:orary)?\s"),
    re.compile(r"pg_temp"),
]
_LOCAL_SCOPE = re.compile(r"set_config|set\s+local\s+(?:role|search_path|schema|session)\b")
_QUOTED_TABLE = re.compile(r'from (?:"[^"]+"\.)?+"[^"]+"(?!\()')
_FUNCTION = re.compile(r'\b(\w+)"?\s*\(')


def changes_session(sql: str) -> bool:
    """
    Return whether a statement may change its session.

    A wrong yes costs only a new connection, so `DO` and `CALL` count too.
    """
    text = sql.lower()
    return bool(_FIRST_COMMAND.match(text)) or any(each.search(text) for each in _ANYWHERE)


def changes_scope(sql: str) -> bool:
    """Return whether a statement may change the role or the search path, even locally."""
    return bool(_LOCAL_SCOPE.search(sql.lower()))


def functions_called(sql: str) -> list[str]:
    """Return the functions that a hand-written SELECT calls. The ORM's have a quoted table."""
    text = sql.lower().lstrip()
    if not text.startswith("select") or _QUOTED_TABLE.search(text):
        return []
    return _FUNCTION.findall(text)
