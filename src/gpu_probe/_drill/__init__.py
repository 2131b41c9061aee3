"""Known faults, put into a real run to show that it catches them."""
