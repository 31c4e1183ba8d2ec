"""The files of the prefix cache on disk: their folder, their names and their encryption. Nothing here needs torch."""
