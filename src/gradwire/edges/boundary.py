# SHIM: use gradwire.module_io.execution.EAGER
from gradwire.module_io.execution import EAGER

cross = EAGER.call
