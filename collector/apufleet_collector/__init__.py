"""The central service: API, dispatch and store."""
