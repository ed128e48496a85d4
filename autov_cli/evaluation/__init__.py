"""Compare strategies on the same questions: trials run the model, the rest reads their rows."""
