"""Taking two kinds of repeated work out of Triton's interpreter. They are a third of a kernel test's time."""

import functools

from triton.runtime import interpreter


def _patch_language_once_a_launch():
    """It patches all of `triton.language` again at each call of one Triton function by another."""
    launch = interpreter.GridExecutor.__call__
    patch_and_call = interpreter.InterpretedFunction.__call__
    patched_modules = set()

    def start(executor, *arguments, **named):
        patched_modules.clear()
        return launch(executor, *arguments, **named)

    def call(function, *arguments, **named):
        # Our modules all see the language as the kernel's does. Triton's own see it by other names.
        module = function.fn.__module__
        if module.startswith("lowprec.") or module in patched_modules:
            return function.rewrite()(*arguments, **named)
        patched_modules.add(module)
        return patch_and_call(function, *arguments, **named)

    interpreter.GridExecutor.__call__ = start
    interpreter.InterpretedFunction.__call__ = call


def _remember_numpy_types():
    """It builds a table of them for each operation."""
    numpy_type = interpreter._get_np_dtype
    of_scalar = functools.cache(numpy_type)
    interpreter._get_np_dtype = lambda dtype: (
        numpy_type(dtype) if dtype.scalar.is_ptr() else of_scalar(dtype.scalar)
    )


def speed_up():
    _patch_language_once_a_launch()
    _remember_numpy_types()
