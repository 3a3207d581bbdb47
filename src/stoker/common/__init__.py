"""Small helpers that every layer needs: errors, reading text files, and printing safely."""
