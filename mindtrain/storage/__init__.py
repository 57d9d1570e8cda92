"""Where files are kept, other than on this machine: OBS buckets, and local copies of what they hold."""
