"""Where bytes come from. Nothing outside this package reads a checkpoint by its path."""
