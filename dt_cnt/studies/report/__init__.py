"""From run folders to tables, verdicts and figures."""
