"""The accelerators, for the CPU. Each does what a plain call does, and a model calls it by name.

`train.fast=false` leaves them out. docs/performance.md has what each is worth.
"""
