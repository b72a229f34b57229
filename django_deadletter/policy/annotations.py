"""Reading signatures and type hints, also those that name what only a type checker imports."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any, get_type_hints

from django.apps import apps


class _Absorbing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return cls


class Unknown(metaclass=_Absorbing):
    """Stands for a name that cannot be resolved. `Unknown.Part` and `Unknown[int]` do too."""


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but an undefined name in a hint is no error."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def resolve(annotation: Any, module_name: str, known: Mapping[str, Any] | None = None) -> Any:
    """Evaluate one annotation. A name that cannot be found is `Unknown`, and the rest stays."""
    module = sys.modules.get(module_name)
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    namespace, extra = vars(module) if module else {}, dict(known or {})
    while True:
        try:
            return get_type_hints(holder, namespace, extra, include_extras=True)["hint"]
        except NameError as error:
            if not error.name or error.name in extra:
                return Unknown
            extra[error.name] = _import_for_hint(error.name, module) if module else Unknown
        except Exception:  # An annotation can be any expression.
            return Unknown


def _import_for_hint(name: str, module: ModuleType) -> Any:
    """
    Run the import that binds `name` under the module's `if TYPE_CHECKING:`.

    Linters move imports there, and `amount: Decimal` has to mean the same afterwards. Only the
    standard library and the project's packages are imported: another library may be slow to load.
    """
    homes = (module.__name__, *(app.name for app in apps.app_configs.values()))
    allowed = {*sys.stdlib_module_names, *(home.partition(".")[0] for home in homes)}
    with suppress(Exception):  # The source may be missing, and the import may fail.
        for statement, alias in _type_checking_imports(module):
            if name != (alias.asname or alias.name.partition(".")[0]):
                continue
            source = getattr(statement, "module", None) or alias.name
            if getattr(statement, "level", 0) or source.partition(".")[0] in allowed:
                statement.names = [alias]
                scope = {"__name__": module.__name__, "__package__": module.__package__}
                exec(ast.unparse(statement), scope)
                return scope[name]
    return Unknown


def _type_checking_imports(
    module: ModuleType,
) -> Iterator[tuple[ast.Import | ast.ImportFrom, ast.alias]]:
    for block in ast.parse(inspect.getsource(module)).body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for statement in block.body:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    yield from ((statement, alias) for alias in statement.names)
