"""The daemon on each host: telemetry, the job runner and the link to the collector."""
