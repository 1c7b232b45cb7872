"""Finding, fetching and listing models."""
