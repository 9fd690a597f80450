# SHIM: use gradwire.module_io.interceptor
from typing import Any

from gradwire.module_io.checkpoint_replay import CheckpointPhase
from gradwire.module_io.interceptor import ModuleInterceptor


class Run:
    EARLY = CheckpointPhase.REENTRANT_FORWARD
    LATE = CheckpointPhase.REENTRANT_RECOMPUTE
    SPARE = CheckpointPhase.NONREENTRANT_RECOMPUTE


class Station(ModuleInterceptor[Any]):
    open, close = ModuleInterceptor.attach, ModuleInterceptor.detach

    def __init_subclass__(cls) -> None:
        cls.decide, cls.run_eager, cls.run_traced = cls.plan, cls.perform, cls.trace  # type: ignore
