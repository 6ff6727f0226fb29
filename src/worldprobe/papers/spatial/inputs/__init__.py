"""Text with known truth: relations, sentences, questions and scenes."""
