"""What a training process calls to record itself."""
