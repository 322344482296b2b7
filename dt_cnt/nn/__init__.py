"""Network parts that the tasks share."""
