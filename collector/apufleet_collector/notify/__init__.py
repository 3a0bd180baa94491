"""Messages to people when a host's trouble begins or ends: see docs/reference/notifications.md."""
