"""Python runs this as it starts, in a process that a rank has started."""

from tests.simulated_device.disguise import put_on

put_on()
