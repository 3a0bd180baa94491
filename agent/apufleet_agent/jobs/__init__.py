"""Running jobs: the runner starts an attempt, whose executor runs steps in worker sessions."""
