"""Where workers run, and how they are started, watched and replaced."""
