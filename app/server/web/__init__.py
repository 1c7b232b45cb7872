"""What every route shares: who may ask, how a body is read, and how an error is written."""
