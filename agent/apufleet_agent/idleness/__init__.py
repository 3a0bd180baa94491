"""Whether the host is free: observed, judged by pure functions, and watched."""
