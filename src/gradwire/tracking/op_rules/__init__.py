"""What each op does to the axes of its operands, in one file for each family of ops.

Each file lists its ops in `OPS`, and `table.py` joins those lists. `spec.py` defines
what a rule is. CONTRIBUTING.md shows how to add one.
"""
