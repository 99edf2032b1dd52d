"""Plans and views: all that a kernel's author needs to ask for memory and launches. Internal."""
