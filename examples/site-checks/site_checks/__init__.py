"""Example plug-in checks for gpu-probe: one for a node, one for each GPU, and one for each pair of nodes."""
