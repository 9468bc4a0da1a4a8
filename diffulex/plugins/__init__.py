"""Finding and importing a user's strategy or family."""
