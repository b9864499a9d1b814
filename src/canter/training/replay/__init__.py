"""Where experience is kept, and the one loop of updates that draws from it."""
