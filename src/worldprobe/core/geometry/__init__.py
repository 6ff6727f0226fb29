"""What shape is a code, and does it hold elsewhere?"""
