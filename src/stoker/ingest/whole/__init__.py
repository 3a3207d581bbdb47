"""What can be worked out only from a file as a whole: metrics, repeats, steps and restarts."""
