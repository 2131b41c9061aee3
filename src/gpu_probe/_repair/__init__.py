"""Takes nodes out of service, retests them, and puts them back."""
