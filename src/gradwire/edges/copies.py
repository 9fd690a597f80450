# SHIM: use gradwire.module_io.execution.TRACED
from gradwire.module_io.execution import TRACED

cross = TRACED.call
