"""Readers for other projects' data formats, and exporters to Dopamine and Minari."""
