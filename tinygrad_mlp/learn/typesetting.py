"""Typesetting formulas as MathML, which notebooks and browsers display without a library."""

import ast
from html import escape

from .formulas import PLACEHOLDER, Formula

_SYMBOLS = {
    "x_hat": '<mover accent="true"><mi>x</mi><mo>^</mo></mover>',
    **{name: f"<mi>&#{code};</mi>" for name, code in (("sigma", 963), ("eps", 949))},
    **{name: f"<mi>&#{code};</mi>" for name, code in (("Phi", 934), ("phi", 966))},
}
_STYLE = "font-family:STIX Two Math,Cambria Math,Latin Modern Math,DejaVu Math TeX Gyre,math"
_SUM, _PRODUCT, _ATOM = 1, 2, 3  # precedences; a comparison has 0
_OPERATORS = {
    ast.Add: ("+", _SUM), ast.Sub: ("&#8722;", _SUM), ast.Mult: ("&#183;", _PRODUCT),
    ast.MatMult: ("&#183;", _PRODUCT), ast.BitAnd: ("&#8743;", 0), ast.BitOr: ("&#8744;", 0),
    ast.Lt: ("&lt;", 0), ast.LtE: ("&#8804;", 0), ast.Gt: ("&gt;", 0), ast.GtE: ("&#8805;", 0),
    ast.Eq: ("=", 0), ast.NotEq: ("&#8800;", 0),
}  # fmt: skip


class Typesetter:
    """Writes `d_v` as the derivative of `loss_name` by `v`.

    If `has_arrays` is set, an elementwise product gets its own sign, unlike a matrix product.
    """

    def __init__(self, loss_name: str, has_arrays: bool) -> None:
        self._loss_name, self._has_arrays = loss_name, has_arrays
        self._names: dict[int, str] = {}

    def write_equation(self, left: Formula, right: Formula | None = None, sign: str = "=") -> str:
        """Return a `math` element for `left`, or for the equation `left sign right`."""
        sides = []
        for formula in (left, right) if right else (left,):
            self._names = formula.names
            sides.append(self._write(ast.parse(formula.template, mode="eval").body))
        return f'<math displaystyle="true" style="{_STYLE}">{f"<mo>{sign}</mo>".join(sides)}</math>'

    def _write(self, node: ast.AST, min_precedence: int = 0) -> str:
        markup, precedence = self._convert(node)
        return f"<mrow>{markup}</mrow>" if precedence >= min_precedence else _enclose(markup)

    def _convert(self, node: ast.AST) -> tuple[str, int]:
        write = self._write
        match node:
            case ast.Name(name) if placeholder := PLACEHOLDER.fullmatch(name):
                name = _write_name(self._names[int(placeholder[2])])
                if not placeholder[1]:
                    return name, _ATOM
                loss = _write_name(self._loss_name)
                parts = "".join(f"<mrow><mi>&#8706;</mi>{part}</mrow>" for part in (loss, name))
                return f"<mfrac>{parts}</mfrac>", _PRODUCT
            case ast.Name(name):
                return _SYMBOLS.get(name) or _write_name(name), _ATOM
            case ast.BinOp(left, ast.Div(), right):
                return f"<mfrac>{write(left)}{write(right)}</mfrac>", _PRODUCT
            case ast.BinOp(left, ast.Pow(), right):
                return f"<msup>{write(left, _ATOM)}{write(right)}</msup>", _PRODUCT
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                sign, precedence = _OPERATORS[type(op)]
                has_number = isinstance(left, ast.Constant) or isinstance(right, ast.Constant)
                if isinstance(op, ast.Mult) and self._has_arrays and not has_number:
                    sign = "&#8857;"
                # Products of the two kinds do not associate, and nor does a difference.
                right_minimum = _ATOM if isinstance(right, ast.BinOp | ast.UnaryOp) else 0
                if precedence == _SUM or type(getattr(right, "op", 0)) in (ast.Div, ast.Pow):
                    right_minimum = _PRODUCT
                is_mixed = {type(op), type(getattr(left, "op", op))} == {ast.Mult, ast.MatMult}
                first = write(left, _ATOM if is_mixed else max(precedence, _SUM))
                return f"{first}<mo>{sign}</mo>{write(right, max(right_minimum, _SUM))}", precedence
            case ast.UnaryOp(ast.USub(), operand):
                return f"<mo>&#8722;</mo>{write(operand, _PRODUCT)}", _SUM
            case ast.Attribute(value, "T"):
                return f"<msup>{write(value, _ATOM)}<mi>T</mi></msup>", _ATOM
            case ast.Attribute(value, name):
                return f"{write(value, _ATOM)}<mtext>.{name}</mtext>", _ATOM
            case ast.Call(ast.Name("sqrt"), [argument]):
                return f"<msqrt>{write(argument)}</msqrt>", _ATOM
            case ast.Call(function, arguments, keywords):
                items = "<mo>,</mo>".join(map(write, [*arguments, *keywords]))
                return write(function) + _enclose(items), _ATOM
            case ast.Subscript(value, ast.Name() as index):
                return write(value, _ATOM) + _enclose(write(index), "[]"), _ATOM
            case ast.Subscript(value, index):
                text = Formula(ast.unparse(ast.Subscript(ast.Name(""), index)), self._names)
                return f"{write(value, _ATOM)}<mtext>{escape(text)}</mtext>", _ATOM
        is_atom = isinstance(node, ast.Constant | ast.Tuple | ast.List | ast.keyword)
        return f"<mtext>{escape(Formula(ast.unparse(node), self._names))}</mtext>", _ATOM * is_atom


def _write_name(name: str) -> str:
    return f"<mi>{escape(name)}</mi>"


def _enclose(markup: str, brackets: str = "()") -> str:
    tag = "<mo>" if "<mfrac>" in markup else '<mo stretchy="false">'
    return f"<mrow>{tag}{brackets[0]}</mo>{markup}{tag}{brackets[1]}</mo></mrow>"


def make_name_formula(name: str, is_gradient: bool = False) -> Formula:
    return Formula("d_0_" if is_gradient else "_0_", {0: name})
