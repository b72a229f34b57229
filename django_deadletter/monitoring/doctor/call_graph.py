"""
Follows the calls in a task's source, to see its journal's entries and the work outside them.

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

from django.db.models.manager import ManagerDescriptor

from ...backend import enqueue_many
from ...client.effects import aeffect, effect
from ...client.steps import astep, step
from ...client.waits import agather, asleep, await_for, gather, sleep, wait_for
from ...core.compat import Task
from .paths import WAIT, Choice, Path, work_before_waits

# How many calls deep to look: enough for a handler, a service, a gateway and its helper.
_DEPTH = 4
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_Function = ast.FunctionDef | ast.AsyncFunctionDef
# The kind of entry that each of our functions makes.
_KINDS: dict[Any, str] = {
    **dict.fromkeys((effect, aeffect), "effect"),
    **dict.fromkeys((step, astep), "step"),
    **dict.fromkeys((sleep, asleep), "sleep"),
    **dict.fromkeys((wait_for, await_for), "event"),
    **dict.fromkeys((gather, agather), "gather"),
}
# What does something more at each call: functions by their package, and a manager's methods.
_ACTIONS = {
    "django": ("send_mail", "send_mass_mail", "mail_admins", "mail_managers"),
    "httpx": ("post", "patch"),
    "requests": ("post", "patch"),
}
_INSERTS = ("create", "acreate", "bulk_create", "abulk_create")


@dataclass
class TaskCalls:
    kinds: set[str] = field(default_factory=set)
    # Tasks by name. Those enqueued inside an entry are left out, because that happens once.
    enqueued: "dict[str, Task[Any, Any]]" = field(default_factory=dict)
    # The names of the tasks and the actions that come before a wait, outside any entry.
    before_waits: set[str] = field(default_factory=set)


def calls_of(handler: Callable[..., Any]) -> TaskCalls:
    calls, package = TaskCalls(), handler.__module__.partition(".")[0]
    paths: dict[FunctionType, Path] = {}
    functions: list[tuple[Any, Any]] = [(inspect.unwrap(handler), None)]
    for _ in range(_DEPTH):
        callers, functions = functions, []
        for function, owner in callers:
            if type(function) is FunctionType and function not in paths:
                paths[function] = []
                if _is_in_project(function, package) and (tree := _tree(function)):
                    visitor = _FunctionVisitor(function, owner, tree, calls)
                    functions += visitor.functions
                    paths[function] = visitor.path
    if calls.kinds & {"sleep", "event", "gather"}:
        calls.before_waits = work_before_waits(inspect.unwrap(handler), paths)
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
        self.path: Path = []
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
        if type(called) is FunctionType:
            if kind := _KINDS.get(called):
                self._calls.kinds.add(kind)
                self.path += [] if kind in ("effect", "step") else [WAIT]
                return
            if called.__name__ in _ACTIONS.get(str(called.__module__).partition(".")[0], ()):
                self.path.append(ast.unparse(node.func))
        if called is enqueue_many and node.args:
            self._enqueues(self._resolve(node.args[0]))
        self.generic_visit(node)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._add_choice([node.body, node.orelse])

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._add_choice([[], *(case.body for case in node.cases)])

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._add_choice([[], node.body])

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        """Add a loop twice, because the end of one round comes before the start of the next."""
        start = len(self.path)
        self.generic_visit(node)
        self.path += self.path[start:]

    visit_AsyncFor = visit_While = visit_For

    def _add_choice(self, blocks: list[list[ast.stmt]]) -> None:
        outer, choice = self.path, Choice([], [])
        for block in blocks:
            self.path = []
            for statement in block:
                self.visit(statement)
            leaves = block and isinstance(block[-1], ast.Return | ast.Raise)
            (choice.leaving if leaves else choice.going_on).append(self.path)
        self.path = [*outer, choice]

    def visit_Attribute(self, node: ast.Attribute) -> None:
        # A reference counts without a call, as in `on_commit(partial(send.enqueue, 1))`.
        owner = self._resolve(node.value)
        if node.attr in ("enqueue", "aenqueue"):
            self._enqueues(owner)
        elif node.attr in _INSERTS and type(owner) is ManagerDescriptor:
            self.path.append(ast.unparse(node))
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
            self.path.append(task.module_path)

    def _refers_to(self, value: Any, owner: Any) -> None:
        if type(value) is MethodType:
            value, owner = value.__func__, value.__self__
        if type(value) in (FunctionType, staticmethod, classmethod):
            is_module = issubclass(type(owner), ModuleType)
            self.functions.append((inspect.unwrap(value), None if is_module else owner))
            self.path.append(inspect.unwrap(value))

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
