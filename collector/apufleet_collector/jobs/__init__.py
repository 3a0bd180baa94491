"""Jobs: their submission, queues, states and results."""
