"""Process lists, launch descriptions and the entry points of the nodes."""
