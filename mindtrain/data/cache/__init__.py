"""Caches in the user's cache folder, so that only one process on a machine does each slow step of preparing data."""
