"""Who may use the collector: certificates, tokens and the audit log."""
