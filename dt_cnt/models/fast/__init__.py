"""Accelerators for the CPU. Each gives the result of a plain torch call, in less time.

`train.fast=false` turns them off. docs/performance.md says how much each one gains.
"""
