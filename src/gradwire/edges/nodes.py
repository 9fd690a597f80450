# SHIM: use gradwire.module_io.identity_nodes
from gradwire.module_io.identity_nodes import with_grad_hook as edge

__all__ = ["edge"]
