"""Planning runs, giving them folders, and carrying them out."""
