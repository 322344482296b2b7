"""Evaluating and using a trained agent: rollouts, videos, exports and estimates from logs."""
