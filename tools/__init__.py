"""Commands for people who work on Keel. They are not part of the installed package."""
