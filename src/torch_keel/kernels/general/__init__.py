"""The kernels that most ops rest on. They take traced functions for what they load and store."""
