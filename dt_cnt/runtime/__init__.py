"""The machine: devices, processes, memory limits and random seeds."""
