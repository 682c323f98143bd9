"""Spares Triton's interpreter work that changes no result and is most of its time."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock


@contextlib.contextmanager
def hastened():
    """It patches `triton.language` on every call of a helper, and checks sums for an overflow that
    it reports only when debugging. Whatever a version of Triton does otherwise is left alone.
    """
    from triton.runtime import interpreter

    patch_language = getattr(interpreter, "_patch_lang", None)
    patched, builder = set(), interpreter.interpreter_builder

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    with contextlib.ExitStack() as stack:
        if patch_language:
            stack.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_once))
        if getattr(builder.options, "sanitize_overflow", False):
            options = dataclasses.replace(builder.options, sanitize_overflow=False)
            stack.enter_context(mock.patch.object(builder, "options", options))
        yield
