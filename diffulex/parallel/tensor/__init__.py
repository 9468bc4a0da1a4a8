"""One copy of the model on several devices. Rank 0 leads, and the other ranks follow."""
