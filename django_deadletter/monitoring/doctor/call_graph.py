"""
Follows the calls in a task's source, to see whether it has effects and which tasks it enqueues.

Names are followed only where they are certain, so this can miss a call but does not invent one.
"""

import ast
import inspect
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ...backend import enqueue_many
from ...client.effects import aeffect, effect
from ...core.compat import Task

# How many calls deep to look: enough for a handler, a service, a gateway and its helper.
_DEPTH = 4
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class TaskCalls:
    has_effects: bool = False
    # Tasks by name. Those enqueued inside an effect are left out, because that happens once.
    enqueued: "dict[str, Task[Any, Any]]" = field(default_factory=dict)


def calls_of(handler: Callable[..., Any]) -> TaskCalls:
    calls, package = TaskCalls(), handler.__module__.partition(".")[0]
    seen: set[FunctionType] = set()
    functions: list[tuple[Any, Any]] = [(inspect.unwrap(handler), None)]
    for _ in range(_DEPTH):
        callers, functions = functions, []
        for function, owner in callers:
            if type(function) is FunctionType and function not in seen:
                seen.add(function)
                if _is_in_project(function, package) and (tree := _tree(function)):
                    functions += _FunctionVisitor(function, owner, tree, calls).functions
    return calls


def _is_in_project(function: FunctionType, package: str) -> bool:
    """Return whether a function is the project's, which may be installed among its libraries."""
    home = str(function.__module__).partition(".")[0]
    is_library = function.__code__.co_filename.startswith(_LIBRARIES)
    return home == package or not (is_library or home == "django_deadletter")


@lru_cache(maxsize=1000)
def _tree(function: FunctionType) -> _Function | None:
    try:
        source = inspect.getsource(function)
        # Under an `if`, a method's indented source is valid as it stands.
        module = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((node for node in ast.walk(module) if isinstance(node, _Function)), None)


class _FunctionVisitor(ast.NodeVisitor):
    """Adds what one function does to `calls`, and lists the functions that it refers to."""

    def __init__(self, function: FunctionType, owner: Any, tree: _Function, calls: TaskCalls):
        # Each comes with the class or the instance that it was looked up on, if there is one.
        self.functions: list[tuple[Any, Any]] = []
        self._calls = calls
        self._known = dict(function.__globals__)
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):
                self._known[name] = cell.cell_contents
        # For each local name, every node that gives it a value.
        self._locals: dict[str, list[ast.AST]] = defaultdict(list)
        self._find_locals(tree)
        if owner is not None and tree.args.args and tree.args.args[0].arg in ("self", "cls"):
            self._known[tree.args.args[0].arg] = owner
            del self._locals[tree.args.args[0].arg]
        self._entered: set[ast.AST] = set()
        self._enter(tree)

    def visit_Call(self, node: ast.Call) -> None:
        called = self._resolve(node.func)
        if called is effect or called is aeffect:
            self._calls.has_effects = True
            return
        if called is enqueue_many and node.args:
            self._enqueues(self._resolve(node.args[0]))
        self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        # A reference counts without a call, as in `on_commit(partial(send.enqueue, 1))`.
        owner = self._resolve(node.value)
        if node.attr in ("enqueue", "aenqueue"):
            self._enqueues(owner)
        self._refers_to(self._resolve(node), owner)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._refers_to(self._resolve(node), None)
            for value in self._locals.get(node.id, ()):
                if isinstance(value, _Function | ast.Lambda):
                    self._enter(value)

    def visit_FunctionDef(self, node: _Function) -> None:
        """Skip an inner function. It is read where it is used, which may be inside an effect."""

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assign(self, node: ast.Assign) -> None:
        if not isinstance(node.value, ast.Lambda):
            self.generic_visit(node)

    def _enter(self, function: _Function | ast.Lambda) -> None:
        if function not in self._entered:
            self._entered.add(function)
            for part in [function.body] if isinstance(function, ast.Lambda) else function.body:
                self.visit(part)

    def _enqueues(self, task: Any) -> None:
        if issubclass(type(task), Task):
            self._calls.enqueued[task.module_path] = task

    def _refers_to(self, value: Any, owner: Any) -> None:
        if type(value) is MethodType:
            value, owner = value.__func__, value.__self__
        if type(value) in (FunctionType, staticmethod, classmethod):
            is_module = issubclass(type(owner), ModuleType)
            self.functions.append((inspect.unwrap(value), None if is_module else owner))

    def _find_locals(self, tree: _Function) -> None:
        assigned: dict[ast.AST, ast.AST] = {}
        for node in ast.walk(tree):
            match node:
                case ast.Assign(targets=[target], value=value):
                    assigned[target] = value
                case ast.Name(ctx=ast.Store()):
                    self._locals[node.id].append(assigned.get(node, ast.Pass()))
                case ast.arg():
                    self._locals[node.arg].append(node)
                case ast.FunctionDef() | ast.AsyncFunctionDef() if node is not tree:
                    self._locals[node.name].append(node)
                case ast.Import() | ast.ImportFrom():
                    with suppress(Exception):  # The job will report this failure itself.
                        self._import(node)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", self._known, None, [alias.name], node.level)
                self._known[alias.asname or alias.name] = getattr(module, alias.name)
            else:
                module, top = import_module(alias.name), alias.name.partition(".")[0]
                self._known[alias.asname or top] = module if alias.asname else sys.modules[top]

    def _resolve(self, node: ast.AST, through: frozenset[str] = frozenset()) -> Any:
        """Return what an expression stands for, or None. A class stands for its new instances."""
        match node:
            case ast.Name(id=name) if name in self._locals:
                first, *others = self._locals[name]
                return None if others or name in through else self._resolve(first, through | {name})
            case ast.Name(id=name):
                return self._known.get(name)
            case ast.Attribute():
                return _attribute(self._resolve(node.value, through), node.attr)
            case ast.Call(func=ast.Attribute(attr="using", value=receiver)):
                task = self._resolve(receiver, through)
                return task if issubclass(type(task), Task) else None
            case ast.Call():
                called = self._resolve(node.func, through)
                return called if issubclass(type(called), type) else None
        return None


def _attribute(owner: Any, name: str) -> Any:
    # isinstance() and getattr() would evaluate a lazy object or run a property.
    if issubclass(type(owner), Task) and name in ("call", "acall", "func"):
        return owner.func
    if owner is sys.modules["django_deadletter"]:  # Its exports are lazy.
        return getattr(owner, name, None)
    return None if owner is None else inspect.getattr_static(owner, name, None)
