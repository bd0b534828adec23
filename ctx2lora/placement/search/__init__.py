"""Finding layouts, by our planner and by the baselines."""
