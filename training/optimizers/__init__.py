"""From gradients to new weights. kinds.py builds the optimizers, and update.py steps them."""

from .edits import check_edits
from .groups import Group, freeze
from .kinds import check_kind, optimizer_kind
from .schedules import schedule
from .update import Optimizers

__all__ = ["Group", "Optimizers", "check_edits", "check_kind", "freeze", "optimizer_kind", "schedule"]
