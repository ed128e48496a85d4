"""Label questions, and train a ranker on the labels."""
