"""Rules for primitives, switches and arithmetic. An expression is parsed and walked, never run."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..values import MEGAPIXEL_AREA, Unread, attempt
from .models import either_chain
from .record import NodeInputs, Outputs, RuleBook

_LARGEST = 2**64
_PLAIN_ARITHMETIC = re.compile(r"[\w\s+\-*/%().,<>=!&|~^\[\]]{1,400}", re.ASCII)
NUMBER_RULES = RuleBook()


def _shift_left(value: int, places: int) -> int:
    return value << min(places, 128)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # it works in floats, so a huge power fails at once
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": lambda *values: sum(values),
    "round": lambda value, digits=None: round(value, digits and max(digits, -30)),
    "abs": abs,
    "int": int,
    "float": float,
    **{f.__name__: f for f in (math.pow, math.sqrt, math.ceil, math.floor, math.log, math.log2, math.log10)},
    **{f.__name__: f for f in (math.sin, math.cos, math.tan)},
}


def _bounded(node: ast.expr, names: Mapping[str, float]) -> Any:
    value = _walk(node, names)
    if type(value) not in (int, float, bool) or not abs(value) < _LARGEST:
        raise ValueError("not a number of a usual size")
    return value


def _arguments(call: ast.Call, names: Mapping[str, float]) -> list[float]:
    if len(call.args) == 1 and isinstance(call.args[0], ast.Name) and call.args[0].id == "values":
        return list(names.values())
    return [_bounded(argument, names) for argument in call.args]


def _walk(node: ast.expr, names: Mapping[str, float]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_bounded(node.operand, names))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_bounded(node.left, names), _bounded(node.right, names))
    if isinstance(node, ast.IfExp):
        return _bounded(node.body if _bounded(node.test, names) else node.orelse, names)
    if isinstance(node, ast.Compare):
        values = [_bounded(part, names) for part in (node.left, *node.comparators)]
        return all(_OPERATORS[type(op)](*values[place : place + 2]) for place, op in enumerate(node.ops))
    if isinstance(node, ast.BoolOp):
        for part in node.values[:-1]:
            if bool(value := _bounded(part, names)) == isinstance(node.op, ast.Or):
                return value
        return _bounded(node.values[-1], names)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
        return _FUNCTIONS[node.func.id](*_arguments(node, names))
    raise ValueError("not arithmetic")


def arithmetic_value(expression: str, names: Mapping[str, float]) -> float:
    """Raises ValueError for anything but plain arithmetic with a finite result."""
    if not _PLAIN_ARITHMETIC.fullmatch(expression):
        raise ValueError("not arithmetic")
    try:
        value: float = _bounded(ast.parse(expression.strip(), mode="eval").body, names)
    except (SyntaxError, KeyError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
        raise ValueError("not arithmetic") from error
    return value


@NUMBER_RULES.rule("PrimitiveInt PrimitiveFloat PrimitiveBoolean PrimitiveString PrimitiveStringMultiline", "value")
@NUMBER_RULES.rule("BOOLConstant", "value")
def _primitive(inputs: NodeInputs) -> Outputs:
    return [inputs.values.get("value")]


@NUMBER_RULES.rule("mxSlider", "Xi Xf isfloatX")
@NUMBER_RULES.rule("mxSlider2D", "Xi Xf Yi Yf isfloatX isfloatY")
def _slider(inputs: NodeInputs) -> Outputs:
    axes = [axis for axis in "XY" if inputs.has(f"{axis}i")]
    return [inputs.number(axis + ("f" if inputs.number(f"isfloat{axis}") > 0 else "i")) for axis in axes]


@NUMBER_RULES.rule("ComfyNumberConvert")
def _converted_number(inputs: NodeInputs) -> Outputs:
    return [float(inputs.number("value")), int(inputs.number("value"))]


@NUMBER_RULES.rule("ComfyMathExpression", "expression")
def _math_expression(inputs: NodeInputs) -> Outputs:
    names = {name.removeprefix("values."): inputs.number(name) for name in inputs.group("values")}
    try:
        value = arithmetic_value(inputs.of("expression", str), names)
    except ValueError:
        raise Unread(f"the expression in {inputs.label} is not plain arithmetic with a usable result") from None
    return [float(value), int(value), bool(value)]


@NUMBER_RULES.rule("ResolutionSelector", "aspect_ratio megapixels multiple")
def _selected_resolution(inputs: NodeInputs) -> Outputs:
    ratio = re.match(r"([0-9]{1,3}):([0-9]{1,3})", inputs.of("aspect_ratio", str))
    if not ratio:
        raise inputs.unusable("aspect_ratio")
    across, down, multiple = int(ratio[1]), int(ratio[2]), inputs.whole("multiple", 8)
    scale = math.sqrt(inputs.number("megapixels") * MEGAPIXEL_AREA / (across * down))
    return [round(side * scale / multiple) * multiple for side in (across, down)]


def chosen_input(inputs: NodeInputs) -> str:
    """The one input of a switch that ComfyUI works out."""
    return "on_true" if inputs.number("switch") else "on_false"


@NUMBER_RULES.rule("ComfySwitchNode", "switch")
def _switch(inputs: NodeInputs) -> Outputs:
    choice = attempt(lambda: chosen_input(inputs))
    if isinstance(choice, str):
        return [inputs.values.get(choice)]
    chain = either_chain(inputs, ("on_false", "on_true"))
    return [chain if isinstance(chain.file_name, str) else choice]
