"""--predict over folders and videos: the video clock, storing and drawing."""
