"""How a run ends early: after a signal, a data error or a stall."""

from .halts import Halt, Halts

__all__ = ["Halt", "Halts"]
