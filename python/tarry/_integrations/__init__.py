"""What other libraries need in order to accept the device."""
