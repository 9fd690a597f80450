"""Every private PyTorch name that gradwire uses, by subsystem, and the one way to patch PyTorch.

Each name has a test under `tests/torch_compat` that fails if PyTorch changes it. This package
imports nothing from the rest of gradwire but its base error.
"""
