"""Using a model that another of the user's processes holds. A command's first token waits for what this imports."""
