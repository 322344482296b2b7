"""Conditioning on Noisy Targets, the method alone. It imports nothing but torch."""
