"""A pure function from a trace to a relocatable program."""
