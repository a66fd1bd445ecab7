"""Commands that measure speed and accuracy."""
