"""The two ends of an attempt: its offer and its report."""
