"""What is kept in the user's cache folder, so that one process on a machine prepares each thing once."""
