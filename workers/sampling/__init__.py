"""From logits to tokens, for all the rows of a step at once."""
