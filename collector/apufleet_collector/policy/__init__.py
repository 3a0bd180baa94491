"""Pure rules of when a host may run a job."""
