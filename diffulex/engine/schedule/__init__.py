"""The host's side of a step: requests, plans, pages and guesses. It runs no model."""
