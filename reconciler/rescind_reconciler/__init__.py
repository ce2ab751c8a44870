"""Finds out how each open operation ended, most consequential first and at a bounded rate."""

from rescind_reconciler.pacing import Limit, Pacing
from rescind_reconciler.reconciler import reconcile

__all__ = ["Limit", "Pacing", "reconcile"]
