"""Three ways to record a plan's launches: the launcher, a shortcut and a replay."""
