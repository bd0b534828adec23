"""The page about a trace. Not named `report`, which is the public function."""
