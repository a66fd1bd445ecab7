"""Tasks that are built on one of the scripts."""
