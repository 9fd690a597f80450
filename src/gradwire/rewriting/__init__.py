"""Change gradients with rules: `rewrite`, `tap`, and the replacements for PyTorch's module hooks.

An *edge* is one input, output or parameter of one call. A *side* is one of `rewrite`'s keywords,
such as `inputs`: it says which edges a rule is for. `rule_chain` turns a side's rules into the
gradient hook of one edge, and `interceptor` puts those hooks on each call of a module.
"""
