"""How each model writes its reasoning and its tool calls: described, derived from its template, read and enforced."""
