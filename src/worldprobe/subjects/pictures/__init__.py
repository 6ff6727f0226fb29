"""Vision-language models, on prompts that have pictures."""
