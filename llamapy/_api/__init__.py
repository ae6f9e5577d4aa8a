"""The public classes and functions. Import them from `llamapy`."""
