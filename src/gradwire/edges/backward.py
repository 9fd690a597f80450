# SHIM: use gradwire.rewriting.rule_chain.applies_rules
from gradwire.rewriting.rule_chain import _apply_rules as apply_rules

__all__ = ["apply_rules"]
