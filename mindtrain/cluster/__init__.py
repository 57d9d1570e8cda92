"""Running as a cluster job: the launcher, ModelArts and OBS. Nothing here imports MindSpore."""
