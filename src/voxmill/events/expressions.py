"""Expressions of a table's columns, such as `abs(particle_type) == 14 and energy > 5`.

The language is that of simpleeval, which walks the syntax tree itself, so no text of a config is run as Python. Here
it is cut down to arithmetic, comparisons and logic, and each of those works on whole columns.
"""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from simpleeval import SimpleEval

from voxmill.errors import UserError, suggest

LONGEST = 2000
CONSTANTS = {"true": True, "false": False, "pi": np.pi}
FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "arcsin": np.arcsin,
    "arccos": np.arccos,
    "arctan": np.arctan,
    "arctan2": np.arctan2,
    "hypot": np.hypot,
    "degrees": np.degrees,
    "radians": np.radians,
    "min": np.minimum,
    "max": np.maximum,
    "isfinite": np.isfinite,
    "isnan": np.isnan,
}
# These give whole numbers for whole numbers, so that ids keep all their digits.
EXACT = (np.add, np.subtract, np.negative, np.positive, np.mod, np.floor_divide, np.abs, np.minimum, np.maximum)
GRAMMAR = "Use columns, numbers, + - * / // % **, == != < <= > >=, `in [1, 2]`, and, or, not, and `A if B else C`."
HABITS = {
    r"&&|\|\|": "Write `and` and `or` for && and ||.",
    r"!(?!=)": "Write `not` for !.",
    r"(?<![=!<>])=(?!=)": "Write == to compare.",
    r"\^": "Write ** for a power.",
}
# A name in backticks, unless it is within a text in quotes.
QUOTED_NAME = re.compile(r"""('[^']*'|"[^"]*")|`([^`]+)`""")


def _is_text(values: Any) -> bool:
    return np.asarray(values).dtype.kind == "U"


def _arithmetic(function: np.ufunc, *operands: Any) -> np.ndarray:
    """Apply a function in 64 bits, so that narrow columns do not overflow."""
    arrays = [np.asarray(operand) for operand in operands]
    if any(map(_is_text, arrays)):
        raise UserError("it calculates with text, which can only be compared.")
    is_exact = function in EXACT and all(array.dtype.kind in "biu" for array in arrays)
    return function(*(array.astype(np.int64 if is_exact else np.float64) for array in arrays))


def _compare(comparison: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if _is_text(left) != _is_text(right):
        raise UserError("it compares text with a number. Put text in quotes, and numbers without.")
    return comparison(left, right)


def _is_among(values: Any, choices: list) -> Any:
    return reduce(np.logical_or, (_compare(operator.eq, values, choice) for choice in choices))


def _logic(function: np.ufunc, *operands: Any) -> Any:
    return function(*map(as_condition, operands))


def as_condition(values: Any) -> np.ndarray:
    """Return values as true and false, or refuse them if they are anything but those, 1 and 0."""
    if _is_text(values) or not np.isin(values, (0, 1)).all():
        raise UserError("it takes values other than true and false for a condition. Compare them with something.")
    return np.asarray(values, bool)


OPERATORS: dict[type, Callable] = {
    ast.Add: partial(_arithmetic, np.add),
    ast.Sub: partial(_arithmetic, np.subtract),
    ast.Mult: partial(_arithmetic, np.multiply),
    ast.Div: partial(_arithmetic, np.divide),
    ast.FloorDiv: partial(_arithmetic, np.floor_divide),
    ast.Mod: partial(_arithmetic, np.mod),
    ast.Pow: partial(_arithmetic, np.power),
    ast.USub: partial(_arithmetic, np.negative),
    ast.UAdd: partial(_arithmetic, np.positive),
    ast.Eq: partial(_compare, operator.eq),
    ast.NotEq: partial(_compare, operator.ne),
    ast.Lt: partial(_compare, operator.lt),
    ast.LtE: partial(_compare, operator.le),
    ast.Gt: partial(_compare, operator.gt),
    ast.GtE: partial(_compare, operator.ge),
    ast.In: _is_among,
    ast.NotIn: lambda values, choices: np.logical_not(_is_among(values, choices)),
    ast.And: partial(_logic, np.logical_and),
    ast.Or: partial(_logic, np.logical_or),
    ast.Not: partial(_logic, np.logical_not),
    ast.BitAnd: partial(_logic, np.logical_and),
    ast.BitOr: partial(_logic, np.logical_or),
    ast.Invert: partial(_logic, np.logical_not),
}
PLAIN_NODES = (ast.Name, ast.Load, ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, *OPERATORS)


class _ColumnEvaluator(SimpleEval):
    """An evaluator whose logic is element by element, where Python's own would ask for one truth value."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        functions = {name: partial(_arithmetic, function) for name, function in FUNCTIONS.items()}
        super().__init__(OPERATORS, functions, names)
        self.nodes |= dict.fromkeys([ast.List, ast.Tuple], lambda node: list(map(self._eval, node.elts)))

    def _eval_unaryop(self, node: ast.UnaryOp) -> Any:
        value = super()._eval_unaryop(node)
        # A negative number stays one of Python's, which is compared in the precision of the column.
        return value.item() if isinstance(node.operand, ast.Constant) else value

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        return reduce(OPERATORS[type(node.op)], map(self._eval, node.values))

    def _eval_compare(self, node: ast.Compare) -> Any:
        operands = list(map(self._eval, [node.left, *node.comparators]))
        links = zip(node.ops, operands, operands[1:])
        return reduce(np.logical_and, (OPERATORS[type(comparison)](left, right) for comparison, left, right in links))

    def _eval_ifexp(self, node: ast.IfExp) -> Any:
        return np.where(as_condition(self._eval(node.test)), self._eval(node.body), self._eval(node.orelse))


def columns_in(text: str, available: Collection[str]) -> list[str]:
    """Return the columns that a text needs: itself if it is among those available, or else those in its expression.

    >>> columns_in("log10(energy) * `weight 2` if is_cc == true else 0", [])
    ['is_cc', 'weight 2', 'energy']
    """
    if text in available:
        return [text]
    tree = _parse(text)
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called]
    columns = [name for name in dict.fromkeys(names) if name in available or name not in CONSTANTS]
    if not columns:
        raise UserError("it has no column in it. Put a name that is a number in backticks, as in `0`.")
    return columns


def can_compute(text: str, available: Collection[str]) -> bool:
    """Tell whether a text is one of those columns, or an expression of some."""
    try:
        return all(column in available for column in columns_in(text, available))
    except UserError:
        return False


def require_columns(text: str, available: Collection[str], table: str) -> None:
    """Raise a `UserError` unless a text is one of the columns of the table of that name, or an expression of some."""
    try:
        lacking = [column for column in columns_in(text, available) if column not in available]
    except UserError as error:
        listed = ", ".join(available)
        raise UserError(f'"{_shown(text)}" is no column of {table}, and {error} The columns are: {listed}.') from None
    if lacking:
        hint = suggest(lacking[0], available)
        listed = f"{hint} It has: {', '.join(available)}." if hint.startswith("Did") else hint
        is_compared = re.search(rf"[=!]=\s*{re.escape(lacking[0])}\b", text)
        as_text = f" For a text, write '{lacking[0]}' in quotes." if is_compared else ""
        raise UserError(f'{table} has no column "{lacking[0]}". {listed}{as_text}')


def compute(text: str, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the column of that name, or else the value of that expression for each row.

    >>> columns = {"type": np.array([-14, 12, 13]), "energy": np.array([0, 2, 9])}
    >>> compute("abs(type) in [12, 14] and not 1 < energy < 5", columns)
    array([ True, False, False])
    """
    if text in columns:
        return columns[text]
    try:
        # What has no value comes out as NaN, which is refused where it matters.
        with np.errstate(all="ignore"):
            return np.asarray(_ColumnEvaluator({**CONSTANTS, **columns}).eval(text, _parse(text)))
    except (UserError, ArithmeticError, RecursionError) as error:
        raise UserError(f'"{_shown(text)}" cannot be worked out: {error}') from None


@cache
def _parse(text: str) -> ast.expr:
    """Return the syntax tree of an expression, or raise a `UserError` if it has anything that is not allowed."""
    if len(text) > LONGEST:
        raise UserError(f"it has {len(text):,} characters, where the limit is {LONGEST:,}. Shorten it.")
    quoted: dict[str, str] = {}

    def placeholder(match: re.Match) -> str:
        if match[1]:
            return match[1]
        name = f"_quoted_{len(quoted)}"
        quoted[name] = match[2]
        return name

    try:
        tree = ast.parse(f"({QUOTED_NAME.sub(placeholder, text)}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UserError(f"it is no expression. {_way_out(text)}") from None
    _check_nodes(tree, text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


def _way_out(text: str) -> str:
    """Return how to write a text that may follow the habits of another language."""
    return next((advice for pattern, advice in HABITS.items() if re.search(pattern, text)), GRAMMAR)


def _check_nodes(tree: ast.expr, text: str) -> None:
    lists = set[ast.expr]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            _check_comparison(node)
            lists.update(node.comparators if isinstance(node.ops[0], ast.In | ast.NotIn) else ())
        elif isinstance(node, ast.Call):
            _check_call(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, int | float | str):
            continue
        elif not isinstance(node, PLAIN_NODES) and node not in lists:
            raise UserError(f"it has a part that expressions do not allow. {_way_out(text)}")


def _check_comparison(comparison: ast.Compare) -> None:
    operands = [comparison.left, *comparison.comparators]
    if any(isinstance(operand, ast.BinOp) and isinstance(operand.op, ast.BitAnd | ast.BitOr) for operand in operands):
        raise UserError("its `&` or `|` would be worked out before the comparison. Write `and` or `or`.")
    if any(isinstance(link, ast.In | ast.NotIn) for link in comparison.ops):
        choices, *others = comparison.comparators
        if others or not isinstance(choices, ast.List | ast.Tuple) or not choices.elts:
            raise UserError("its `in` is not followed by a list, such as [12, 14].")


def _check_call(call: ast.Call) -> None:
    if not isinstance(call.func, ast.Name) or call.func.id not in FUNCTIONS:
        raise UserError(f"it calls a function that is not one of: {', '.join(FUNCTIONS)}.")
    arguments = FUNCTIONS[call.func.id].nin
    if len(call.args) != arguments:
        raise UserError(f"it gives {call.func.id} {len(call.args)} arguments, where that takes {arguments}.")


def _shown(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}…"
