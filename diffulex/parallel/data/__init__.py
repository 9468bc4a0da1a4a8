"""Several copies of the model, each in a Ray actor."""
