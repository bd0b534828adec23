"""What all ops share: dispatch, back ends, tuning, and the sort into segments."""
