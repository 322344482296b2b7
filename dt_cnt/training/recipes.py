"""This module goes once trainer.py no longer imports it."""

from dt_cnt.training.resolver import require_support as check  # noqa: F401
