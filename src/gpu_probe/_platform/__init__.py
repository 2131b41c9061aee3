"""The gateways to the system: NVML, the host, files and processes."""
