"""From a conversation to a prompt: chat templates, their sandbox, and fitting a history to them."""
