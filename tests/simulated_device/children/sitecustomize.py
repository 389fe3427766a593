"""Python runs this as it starts, in a process that a rank has started."""

import sys

# A chat template's sandbox uses no device, and its limit of memory has no room for Paddle.
if not any("tokenizer.sandbox" in word for word in sys.orig_argv):
    from tests.simulated_device.disguise import put_on

    put_on()
