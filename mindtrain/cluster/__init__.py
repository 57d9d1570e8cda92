"""Running a job on a cluster: the launcher, ModelArts, and inputs from OBS. Nothing here imports MindSpore."""

RESUME_VARIABLE = "MINDTRAIN_RESUME_SINCE"
"""This variable holds a Unix time.

If `output_dir` has a later checkpoint, the run resumes from it, whatever the recipe says.
"""
