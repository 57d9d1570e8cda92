"""Reading a run's `output_dir`, and showing it as one HTML page. Nothing here imports MindSpore."""
