"""The operator's command: a gRPC client of the collector."""
