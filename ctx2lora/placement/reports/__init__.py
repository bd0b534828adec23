"""The report on a trace. The package is not named `report`, which is the public function."""
