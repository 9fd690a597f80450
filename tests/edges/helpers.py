# SHIM: for tests/examples/test_domain_adaptation.py; use tests.support.gradients
from tests.module_io.helpers import grads

__all__ = ["grads"]
