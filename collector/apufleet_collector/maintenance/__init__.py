"""Backups, copies and the pruning of old data."""
