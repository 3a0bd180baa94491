"""The central service: the API, the dispatch of jobs, the database and the analysis of results."""
