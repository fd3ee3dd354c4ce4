"""Where and how ops run: execution modes, devices, sharding and cancellation."""
