"""The device table and its look-up."""

from mfu_audit.hardware.table import DeviceSpec, find_device

__all__ = ["DeviceSpec", "find_device"]
