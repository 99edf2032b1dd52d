"""The only code that calls Vulkan. Internal."""
