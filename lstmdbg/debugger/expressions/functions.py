"""The functions, methods and operators of the language.

Each has a signature of its own, so that no argument reaches NumPy's `out`, and each that can give more than it takes
checks the size first.
"""

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lstmdbg import limits
from lstmdbg.errors import LstmdbgError
from lstmdbg.model import arrays, losses
from lstmdbg.model.activations import sigmoid
from lstmdbg.model.arrays import Array

Function = Callable[..., Any]
_LARGE_RESULTS: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()
_PYTHON_NUMBERS = (bool, int, float)


def numeric(value: Any) -> Any:
    """A number or an array of numbers. Python's numbers stay as they are, so they take on an array's precision."""
    if type(value) in _PYTHON_NUMBERS or (type(value) is np.ndarray and value.dtype.kind == "f"):
        return value
    try:
        array = value if isinstance(value, np.ndarray | np.generic) else np.asarray(value)
    except ValueError:
        raise LstmdbgError("the items of a list must all have one shape") from None
    if array.dtype.kind not in "biuf":
        raise LstmdbgError(f"expected numbers, not {str(value)[:40]!r}")
    return array


def as_array(value: Any) -> Array:
    value = numeric(value)
    return value if type(value) is np.ndarray else np.asarray(numeric(np.asarray(value)))


def check_size(elements: float) -> None:
    if elements > limits.RESULT_ELEMENTS:
        raise LstmdbgError(f"the result would have {elements:,} elements, over the limit of {limits.RESULT_ELEMENTS:,}")


def held(result: Any) -> Any:
    """Counts the large results that are alive at once, as in `max(a * 2, a * 3, ...)`."""
    if type(result) is np.ndarray and result.size > limits.RESULT_ELEMENTS // 100 and result.base is None:
        _LARGE_RESULTS[id(result)] = result
        if sum(each.size for each in list(_LARGE_RESULTS.values())) > 3 * limits.RESULT_ELEMENTS:
            raise LstmdbgError("the results on the way have more than three times the limit of elements")
    return result


def check_broadcast(*values: Any) -> None:
    shapes = [shape for value in values if (shape := getattr(value, "shape", ()))]
    if len(shapes) > 1 and len(set(shapes)) > 1:
        try:
            check_size(math.prod(np.broadcast_shapes(*shapes)))
        except ValueError:
            raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not fit together") from None


def _elementwise(function: Function, arity: int) -> Function:
    def call(*operands: Any) -> Any:
        if len(operands) != arity:
            raise TypeError(f"it takes {arity} argument{'s' * (arity > 1)}, not {len(operands)}")
        values = tuple(map(numeric, operands))
        if arity > 1 and (arity > 2 or type(values[1]) is not float):
            check_broadcast(*values)
        result = function(*values)
        if type(result) is int and result.bit_length() > limits.INTEGER_BITS:
            raise LstmdbgError(f"the result has more than {limits.INTEGER_BITS} bits")
        return result

    return call


def _power(base: Any, exponent: Any) -> Any:
    if (
        isinstance(base, int)
        and isinstance(exponent, int)
        and (abs(base).bit_length() - 1) * exponent > limits.INTEGER_BITS
    ):
        raise LstmdbgError(f"the power would have more than {limits.INTEGER_BITS} bits")
    result = base**exponent
    return math.nan if isinstance(result, complex) else result


def _product(function: Function) -> Function:
    def call(left: Any, right: Any) -> Any:
        left, right = np.atleast_1d(as_array(left)), np.atleast_1d(as_array(right))
        stack = math.prod(np.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
        elements = stack * math.prod(left.shape[-2:-1]) * (right.shape[-1] if right.ndim > 1 else 1)
        has_blas = np.result_type(left, right) in (np.float32, np.float64)
        check_size(max(elements, elements * left.shape[-1] // (limits.PRODUCT_TERMS_PER_ELEMENT if has_blas else 1)))
        return function(left, right)

    return call


def _reduction(function: Function) -> Function:
    def call(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return function(as_array(a), axis=axis, keepdims=keepdims)

    return call


def _along(function: Function, default: int | None) -> Function:
    return lambda a, axis=default: function(as_array(a), axis=axis)


def _of_array(function: Function) -> Function:
    return lambda a: function(as_array(a))


def _filled(shape: Any, value: Any) -> Array:
    check_size(math.prod(max(1, operator.index(n)) for n in (shape if isinstance(shape, tuple | list) else [shape])))
    return np.full(shape, numeric(value))


def _arange(*bounds: Any) -> Array:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    check_size(math.ceil((float(stop) - float(start)) / float(step)))
    return np.arange(start, stop, step)


def _joined(function: Function) -> Function:
    return lambda parts, axis=0: function([as_array(part) for part in _short(parts)], axis=axis)


def _short(parts: Any) -> Any:
    if not isinstance(parts, list | tuple):
        raise TypeError("it takes a list of arrays")
    return parts


def _extreme(over_one: Function, of_two: Function) -> Function:
    """Python's `max(a, b)` and NumPy's `max(a, axis=...)` under one name."""
    pairwise = _elementwise(of_two, 2)
    return lambda *values, **options: pairwise(*values) if len(values) > 1 else over_one(*values, **options)


def _floats(a: Any) -> Array:
    array = as_array(a)
    return array if array.dtype.kind == "f" else array.astype(float)


def _norm(a: Array, axis: Any, keepdims: bool) -> Any:
    if axis is None and not keepdims:
        return arrays.norm(_floats(a))
    return np.sqrt(np.square(a, dtype=float).sum(axis, keepdims=keepdims))


def _linalg_norm(a: Any, ord: Any = None, axis: Any = None) -> Any:
    if ord in (2, -2, "nuc") and as_array(a).ndim > 1:  # singular values take cubic time
        check_size(as_array(a).size * min(as_array(a).shape[-2:]) // 10)
    return np.linalg.norm(arrays.widened(as_array(a)), ord, axis)


def _saturated(a: Any, margin: float = 0.05, *, low: float = 0, axis: Any = None) -> Any:
    a = as_array(a)
    return np.mean((a < low + float(margin)) | (a > 1 - float(margin)), axis=axis)


def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    return _elementwise(lambda a, b: np.isclose(a, b, float(rtol), float(atol), equal_nan), 2)(a, b)


def _allclose(*values: Any, **options: Any) -> bool:
    return bool(np.all(_isclose(*values, **options)))


def _quantile(a: Any, q: Any, axis: Any = None, *, scale: float = 1) -> Any:
    a, q = as_array(a), as_array(q)
    check_size(a.size * q.size)
    return np.quantile(a, q / scale, axis)


def _outer(a: Any, b: Any) -> Any:
    return OPERATORS["Mult"](as_array(a).reshape(-1, 1), as_array(b).reshape(1, -1))


def _reshape(a: Any, *shape: Any) -> Array:
    reshaped = as_array(a).reshape(*shape)
    check_size(math.prod(max(1, n) for n in reshaped.shape))  # an empty array can have huge axes
    return reshaped


def _astype(a: Any, dtype: Any) -> Array:
    if dtype not in ("bool", "int", "float", "float16", "float32", "float64"):
        raise TypeError('it takes "bool", "int", "float16", "float32" or "float64"')
    return as_array(a).astype(dtype)


_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod"}
_BITWISE = {"BitAnd": "and_", "BitOr": "or_", "BitXor": "xor"}
_COMPARISONS = {"Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne"}
OPERATORS: dict[str, Function] = {
    **{
        node: _elementwise(getattr(operator, name), 2) for node, name in (_ARITHMETIC | _BITWISE | _COMPARISONS).items()
    },
    "Pow": _elementwise(_power, 2),
    "MatMult": _product(np.matmul),
    "USub": _elementwise(operator.neg, 1),
    "UAdd": _elementwise(operator.pos, 1),
    "Invert": _elementwise(lambda a: not a if isinstance(a, bool) else ~a, 1),
}
"""By the name of the operator's class in `ast`."""

_CONTINUOUS = ["abs", "sqrt", "square", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh"]
_STEPWISE = ["sign", "floor", "ceil", "isnan", "isinf", "isfinite", "logical_not"]
CONTINUOUS: dict[str, Function] = {
    **{name: _elementwise(getattr(np, name), 1) for name in _CONTINUOUS},
    **{name: _elementwise(getattr(np, name), 2) for name in ("maximum", "minimum")},
    "clip": _elementwise(np.clip, 3),
    "sigmoid": lambda a: sigmoid(_floats(a))[()],
    "relu": _elementwise(lambda a: np.maximum(a, 0), 1),
}
STEPWISE: dict[str, Function] = {
    **{name: _elementwise(getattr(np, name), 1) for name in _STEPWISE},
    **{name: _elementwise(getattr(np, name), 2) for name in ("logical_and", "logical_or")},
    "where": _elementwise(np.where, 3),
}
_METHOD_REDUCTIONS = ("sum", "mean", "std", "var", "prod", "min", "max", "any", "all", "argmin", "argmax")
_OTHER_REDUCTIONS = ("median", "ptp", "count_nonzero")
REDUCTIONS: dict[str, Function] = {
    **{name: _reduction(getattr(np.ndarray, name)) for name in _METHOD_REDUCTIONS},
    **{name: _reduction(getattr(np, name)) for name in _OTHER_REDUCTIONS},
    "norm": _reduction(_norm),
}
NUMPY: dict[str, Function] = {
    **CONTINUOUS,
    **STEPWISE,
    **REDUCTIONS,
    **{name: _reduction(getattr(np, name)) for name in ("nanmean", "nanmin", "nanmax", "nansum")},
    **{name: _along(getattr(np, name), None) for name in ("cumsum", "cumprod", "flip", "squeeze")},
    **{name: _along(getattr(np, name), -1) for name in ("sort", "argsort", "diff")},
    **{name: _of_array(getattr(np, name)) for name in ("array", "copy", "ravel", "unique", "argwhere", "flatnonzero")},
    **{name: _of_array(getattr(np, name)) for name in ("zeros_like", "ones_like")},
    **{name: _joined(getattr(np, name)) for name in ("concatenate", "stack")},
    "hstack": lambda parts: np.hstack([as_array(part) for part in _short(parts)]),
    "flatten": _of_array(np.ravel),
    "item": _of_array(np.ndarray.item),
    "astype": _astype,
    "reshape": _reshape,
    "transpose": lambda a, *axes: as_array(a).transpose(*axes),
    "round": lambda a, decimals=0: np.round(as_array(a), min(max(decimals, -300), 300)),
    "power": OPERATORS["Pow"],
    "average": REDUCTIONS["mean"],
    "dot": OPERATORS["MatMult"],
    "matmul": OPERATORS["MatMult"],
    "outer": _outer,
    "quantile": lambda a, q, axis=None: _quantile(a, q, axis),
    "percentile": lambda a, q, axis=None: _quantile(a, q, axis, scale=100),
    "isclose": _isclose,
    "allclose": _allclose,
    "array_equal": lambda a, b: np.array_equal(as_array(a), as_array(b)),
    "zeros": lambda shape: _filled(shape, 0.0),
    "ones": lambda shape: _filled(shape, 1.0),
    "full": lambda shape, value: _filled(shape, float(value)),
    "arange": _arange,
    "linspace": lambda start, stop, num=50: np.linspace(float(start), float(stop), len(_filled(num, False))),
    "eye": lambda n: np.eye(len(_filled((n, n), False))),
    "linalg.norm": _linalg_norm,
    "softmax": lambda a: losses.softmax(_floats(a)),
    "saturated": _saturated,
}
"""`np.mean(h)`, `mean(h)` and `h.mean()` all call the same entry."""

BARE: dict[str, Function] = {
    **NUMPY,
    "max": _extreme(NUMPY["max"], np.maximum),
    "min": _extreme(NUMPY["min"], np.minimum),
    "close": _allclose,
    "len": len,
    "float": lambda a: float(as_array(a).item()),
    "int": lambda a: int(as_array(a).item()),
    "bool": lambda a: bool(as_array(a).item()),
}
CONSTANTS = {"nan": math.nan, "inf": math.inf, "pi": math.pi, "e": math.e, "newaxis": None}
ARRAY_ATTRIBUTES = ("shape", "size", "ndim", "T", "dtype")
