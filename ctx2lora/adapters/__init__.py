"""Reading adapters' files into an `Adapter`, and the pool that holds the loaded ones."""
