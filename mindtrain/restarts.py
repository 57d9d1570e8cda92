"""How a launcher tells its workers that their job may have run before."""

RESUME_VARIABLE = "MINDTRAIN_RESUME_SINCE"
"""This variable holds a Unix time.

If `output_dir` has a later checkpoint, the run resumes from it, whatever the recipe says.
"""
