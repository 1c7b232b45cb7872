"""From the types that files store to the forms that products run on."""
