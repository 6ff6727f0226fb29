"""Models that answer in text about something that another part has read: a vision tower, or an encoder."""
