"""What the kernel says about the host, read from sysfs and procfs alone."""
