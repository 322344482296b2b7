"""Off-policy evaluation from logs. Start at estimator.py; docs/estimate.md has the equations."""
