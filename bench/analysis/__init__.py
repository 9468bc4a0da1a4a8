"""What is made of stored runs: summaries, comparisons, tables and plots."""
