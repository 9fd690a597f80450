"""Every private PyTorch name that gradwire uses, by topic.

Each has a test under `tests/core/private` that fails if PyTorch changes it.
"""
