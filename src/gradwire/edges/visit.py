# SHIM: use gradwire.module_io.call_handler
from gradwire.module_io.call_handler import CallHandler
from gradwire.module_io.call_handler import map_distinct as each_once

__all__ = ["Visit", "each_once"]


class Visit(CallHandler):
    def __init_subclass__(cls) -> None:
        cls.on_inputs, cls.on_outputs = cls.inputs, cls.outputs  # type: ignore
