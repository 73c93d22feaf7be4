"""A mypy plugin that keeps the time for nested NumPy expressions linear in their depth.

NumPy's functions and operators have up to 60 overloads, and mypy infers an argument again for each, so one line can
take minutes. Where an argument is itself an operation or a call, it is checked once and the result is untyped.
"""

from collections.abc import Callable

from mypy.nodes import CallExpr, ComparisonExpr, IndexExpr, ListComprehension, ListExpr, OpExpr, TupleExpr, UnaryExpr
from mypy.plugin import FunctionSigContext, MethodSigContext, Plugin
from mypy.types import AnyType, CallableType, TypeOfAny

COMPOUND_NODES = CallExpr, ComparisonExpr, IndexExpr, ListComprehension, ListExpr, OpExpr, TupleExpr, UnaryExpr
type SignatureContext = FunctionSigContext | MethodSigContext


def erase_signature(context: SignatureContext) -> CallableType:
    "Return the signature in `context`, without types if an argument is a compound expression."
    signature, untyped = context.default_signature, AnyType(TypeOfAny.special_form)
    if not any(isinstance(argument, COMPOUND_NODES) for group in context.args for argument in group):
        return signature
    parameter_types = [untyped] * len(signature.arg_types)
    return signature.copy_modified(arg_types=parameter_types, ret_type=untyped, variables=(), unpack_kwargs=False)


class NestedNumpyPlugin(Plugin):
    def get_function_signature_hook(self, fullname: str) -> Callable[[SignatureContext], CallableType] | None:
        return erase_signature if fullname.startswith("numpy.") else None

    get_method_signature_hook = get_function_signature_hook


def plugin(version: str) -> type[Plugin]:
    "mypy's entry point."
    return NestedNumpyPlugin
