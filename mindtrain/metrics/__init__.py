"""What an evaluation reports beyond its loss."""
