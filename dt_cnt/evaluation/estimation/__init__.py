"""What a policy would score, by simulators that are learned from logs."""
