"""Other projects' configs, flags and weights, turned into ours."""
