"""The world model: the next frame's tokens, from earlier frames and an action."""
