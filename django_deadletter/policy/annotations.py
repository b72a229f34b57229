"""Evaluating annotations, also those that name what only a type checker imports."""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from django.apps import apps

if sys.version_info >= (3, 14):
    import annotationlib

# The special forms that say nothing about a value.
_QUALIFIERS = ("Final", "NotRequired", "ReadOnly", "Required")


class _Absorbing(type):
    """A metaclass whose classes return themselves for any attribute or subscript."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return cls


class Unknown(metaclass=_Absorbing):
    """Stands for a name that cannot be resolved. `Unknown.Part` and `Unknown[int]` do too."""


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return `inspect.signature(function)`, without failing on an undefined name in a hint."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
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


def unwrapped(hint: Any) -> Any:
    """Return the type that an alias, a `NewType`, a type variable or a qualifier stands for."""
    origin = get_origin(hint) or hint
    if type(origin).__name__ == "TypeAliasType":
        return unwrapped(_filled_in(resolve(_value_of(origin), origin.__module__), hint))
    if type(hint).__name__ == "NewType":
        return unwrapped(hint.__supertype__)
    if isinstance(hint, TypeVar) and hint.__bound__:
        return unwrapped(resolve(hint.__bound__, hint.__module__))
    if special_form(hint) in _QUALIFIERS:
        return unwrapped(get_args(hint)[0])
    return hint


def special_form(hint: Any) -> str:
    """Return a name such as "Required" for `Required[int]`, from typing or typing_extensions."""
    return getattr(get_origin(hint), "_name", "")


def is_typed_dict(hint: Any) -> bool:
    # `typing.is_typeddict` does not know those from typing_extensions.
    return inspect.isclass(hint) and hasattr(hint, "__required_keys__")


def fields_of(hint: Any) -> dict[str, Any]:
    """Return the hint of each field of a dataclass, a NamedTuple or a TypedDict."""
    record = get_origin(hint) or hint
    found = {}
    # A base such as `Page[Decimal]` says what the type variables in its own fields stand for.
    generics = {record: hint}
    for base in record.__mro__:
        for parent in vars(base).get("__orig_bases__", ()):
            if inspect.isclass(get_origin(parent)) and get_origin(parent) is not Generic:
                generics[get_origin(parent)] = _filled_in(parent, generics.get(base))
    for base in reversed(record.__mro__):
        inner = {name: item for name, item in vars(base).items() if inspect.isclass(item)}
        known = inner | {p.__name__: p for p in getattr(base, "__type_params__", ())}
        for name, annotation in _annotations_of(base).items():
            resolved = resolve(annotation, base.__module__, known)
            found[name] = _filled_in(resolved, generics.get(base))
    if dataclasses.is_dataclass(record):
        return {field.name: found[field.name] for field in dataclasses.fields(record)}
    return {name: found.get(name, Any) for name in getattr(record, "_fields", found)}


def _annotations_of(holder: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(holder, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(holder)


def _value_of(alias: Any) -> Any:
    try:
        return alias.__value__
    except NameError:
        if sys.version_info >= (3, 14):
            late = annotationlib.Format.FORWARDREF
            return annotationlib.call_evaluate_function(alias.evaluate_value, late)
        return Unknown


def _filled_in(hint: Any, generic: Any) -> Any:
    """Replace the type variables in a part of a generic such as `Page[Decimal]`."""
    origin = get_origin(generic)
    variables = getattr(origin, "__type_params__", ()) or getattr(origin, "__parameters__", ())
    given = dict(zip(variables, get_args(generic), strict=False))
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    if given and get_origin(hint) and (used := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(variable, variable) for variable in used)]
    return hint


def _import_for_hint(name: str, module: ModuleType) -> Any:
    """
    Run the import that binds `name` under the module's `if TYPE_CHECKING:`.

    Linters move imports there, and `amount: Decimal` has to mean the same afterwards. Only the
    standard library and the project's packages are imported: another library may be slow to load.
    """
    packages = (module.__name__, *(app.name for app in apps.app_configs.values()))
    allowed = {*sys.stdlib_module_names, *(path.partition(".")[0] for path in packages)}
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
