"""GPU programs, written in the kernel language, each with the function that adds it to a plan. Internal."""
