"""What is timed and tuned on a card."""
