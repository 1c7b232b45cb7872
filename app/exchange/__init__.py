"""What every interface hands a model and gets back: messages, options and replies."""
