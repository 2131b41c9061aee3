"""Checks that run another program: nccl-tests, gpu-burn or a site's own command."""
