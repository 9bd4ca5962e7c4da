"""Proving two models equal, or showing where they differ."""

from rewrite.proving.checking import check
from rewrite.proving.search import prove
from rewrite.proving.user_rules import Rule
from rewrite.proving.verdict import Counterexample, Verdict

__all__ = ["Counterexample", "Rule", "Verdict", "check", "prove"]
