"""What runs in Ray, and what users import."""
