"""Linux, macOS and the BSDs. What only Linux offers is used where present, and done without."""
