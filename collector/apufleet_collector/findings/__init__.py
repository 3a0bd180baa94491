"""Findings: what each new result says, beside earlier ones and other hosts'."""
