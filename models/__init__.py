"""One more model a file, in a folder for each task."""
