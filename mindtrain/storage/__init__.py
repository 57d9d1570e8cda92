"""Remote storage: OBS buckets, and the local copies of their files."""
