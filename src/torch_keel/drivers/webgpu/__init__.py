"""The WebGPU back end, on wgpu. That aborts the process when a device is lost, so it runs in a child process."""
