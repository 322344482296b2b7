"""Benchmarks and slow reference models. Training and evaluation never import this package."""
