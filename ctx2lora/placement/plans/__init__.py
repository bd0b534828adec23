"""Plans: making, storing, scoring and replaying them."""
