"""What the runtime asks of a graphics API, and the back ends that provide it. Internal."""
