"""The parts of videos-to-actions: finding people, tracks, segments and drawing."""
