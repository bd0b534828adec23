"""What a layout costs: the load on each GPU, and the time of a layer."""
