"""Turns a failure into a short script that needs only torch, for a report to upstream."""
