"""Finding out which rows a layer sees, and running a batch whose rows cannot be followed."""
