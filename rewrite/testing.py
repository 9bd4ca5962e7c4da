"""Assertions for test suites."""

from __future__ import annotations

import warnings
from typing import Any

from rewrite.proving import Verdict, prove

__all__ = ["assert_equivalent"]


def assert_equivalent(left: Any, right: Any, args: tuple[Any, ...] = (), **options: Any) -> Verdict:
    """Fail, with the verdict as the message, unless the two are proved equal. Takes the options of `prove`.

    Where equal sides part in floats on the example, it passes with a `RuntimeWarning`.
    """
    __tracebackhide__ = True
    verdict = prove(left, right, args, **options)
    if verdict.status != "equal":
        raise AssertionError(f"the two sides were not proved equal\n{verdict}")
    for line in verdict.warnings:
        warnings.warn(f"the two sides are equal over the reals, but {line}", RuntimeWarning, stacklevel=2)
    return verdict
