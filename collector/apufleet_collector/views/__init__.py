"""Read-only views of the fleet, for the API and the page."""
