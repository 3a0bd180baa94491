"""Running jobs: runtimes, workers, attempts and the spool."""
