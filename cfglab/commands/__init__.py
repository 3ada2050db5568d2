"""The command lines of modules that are libraries first: their flags, and what they print."""
