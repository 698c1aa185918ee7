"""From a module to an exported program for each of its paths, with all that those take for granted."""
