"""Running as a cluster job: the launcher, ModelArts and OBS. Nothing here imports MindSpore."""

RESUME_VARIABLE = "MINDTRAIN_RESUME_SINCE"
"""A Unix time. If `output_dir` has a checkpoint from after it, the run goes on from there, whatever the recipe says."""
