"""The one generation engine, which every interface shares."""
