"""Devices: their names, the forms that data takes on them, and copies between them."""

from backends.devices import fork as fork  # registers its handlers
from backends.devices.names import (
    NoHostDevice,
    customs,
    device_name,
    devices,
    group_name,
    groups,
    has_host_device,
    jax_device,
    runtime,
    sharding_of,
)
from backends.devices.transfers import MultiProcessArray, fetch, launching, put, wrapped
