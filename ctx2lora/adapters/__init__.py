"""From files to `Adapter`, and the pool that holds the loaded ones."""
