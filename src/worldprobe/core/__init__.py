"""The types that every study is made of, and the one run loop. It knows no model and no paper."""
