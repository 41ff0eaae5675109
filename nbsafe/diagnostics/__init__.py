"""What nbsafe tells the user: one type, a catalogue of codes, and its text, HTML and JSON forms."""
