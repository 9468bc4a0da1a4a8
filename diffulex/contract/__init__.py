"""What strategies, callers and the engine agree on. It imports nothing else of ours, and no torch."""
