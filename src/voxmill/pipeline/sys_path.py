"""The folders that the user's code adds to `sys.path`, worked out by reading it and never by running it."""

import ast
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# The functions and methods that paths are usually made with, by the last part of their names.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Path": Path,
    "abspath": os.path.abspath,
    "absolute": Path.absolute,
    "as_posix": Path.as_posix,
    "cwd": Path.cwd,
    "dirname": os.path.dirname,
    "expanduser": lambda path: type(path)(Path(path).expanduser()),
    "fspath": os.fspath,
    "getcwd": os.getcwd,
    "getenv": os.getenv,
    "home": Path.home,
    "join": os.path.join,
    "joinpath": Path.joinpath,
    "normpath": os.path.normpath,
    "realpath": os.path.realpath,
    "resolve": Path.resolve,
    "str": str,
    "with_name": Path.with_name,
}
# Those of them that are called on a path, which becomes their first argument.
METHODS = ("absolute", "as_posix", "joinpath", "resolve", "with_name")
# The calls that add to the search path, without `sys.` or `site.` in front.
ADDING = ("path.insert", "path.append", "path.extend", "addsitedir")


class Addition(NamedTuple):
    """One statement that adds folders to `sys.path`."""

    line: int
    folders: list[Path] | None
    """The folders that it adds, or `None` if only running the code would tell."""
    comes_first: bool
    """Whether they go before the folders that are there already."""


def find_additions(tree: ast.Module, file: Path) -> list[Addition]:
    """Return what a module adds to the search path, in the order of its lines."""
    names: dict[str, Any] = {"__file__": str(file.absolute())}
    additions = []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AugAssign | ast.Call))
    for node in sorted(statements, key=lambda node: node.lineno):
        if isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            if called.removeprefix("sys.").removeprefix("site.") in ADDING and node.args:
                additions.append(Addition(node.lineno, _folders(node.args[-1], names), called.endswith("insert")))
            continue
        target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        if target.partition("[")[0] == "sys.path":
            comes_first = isinstance(node, ast.Assign) and not ast.unparse(node.value).startswith("sys.path")
            additions.append(Addition(node.lineno, _folders(node.value, names), comes_first))
        else:
            names[target] = _value_or_none(node.value, names) if isinstance(node, ast.Assign) else None
    return additions


def _folders(expression: ast.expr, names: dict[str, Any]) -> list[Path] | None:
    """Return the folders that an expression stands for, or `None` if that cannot be told."""
    value = _value_or_none(expression, names)
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str | Path) for entry in entries):
        return None
    return [Path(entry).resolve() for entry in entries]


def _value_or_none(expression: ast.expr, names: dict[str, Any]) -> Any:
    try:
        return _value(expression, names)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """Evaluate an expression that makes a path. Any other raises an error."""
    known = {"sys.path": [], "os.pardir": os.pardir, "os.sep": os.sep, "os.environ": os.environ}
    match node:
        case _ if ast.unparse(node) in known:
            return known[ast.unparse(node)]
        case ast.Constant(value=str() | int() as value):
            return value
        case ast.Name(id=name) if names[name] is not None:
            return names[name]
        case ast.List(elts=members) | ast.Tuple(elts=members):
            return [_value(member, names) for member in members]
        case ast.JoinedStr(values=parts):
            return "".join(str(_value(part, names)) for part in parts)
        case ast.FormattedValue(conversion=-1, format_spec=None):
            return _value(node.value, names)
        case ast.BinOp(op=ast.Add()):
            return _value(node.left, names) + _value(node.right, names)
        case ast.BinOp(op=ast.Div()):
            return _value(node.left, names) / _value(node.right, names)
        case ast.Attribute(attr="parent" | "parents"):
            return getattr(_value(node.value, names), node.attr)
        case ast.Subscript():
            return _value(node.value, names)[_value(node.slice, names)]
        case ast.Call(func=function, keywords=[]):
            name = ast.unparse(function).rpartition(".")[2]
            arguments = [_value(argument, names) for argument in node.args]
            if isinstance(function, ast.Attribute) and (name in METHODS or (name == "expanduser" and not arguments)):
                arguments.insert(0, _value(function.value, names))
            return FUNCTIONS[name](*arguments)
    raise ValueError("It is no expression for a path.")
