"""A program that imports MindSpore and counts its NPUs."""

import faulthandler
import signal

from mindtrain.doctor.child import record

if __name__ == "__main__":
    # The time limit ends this with SIGTERM, and the stack then shows where it hung.
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    import mindspore

    record(version=mindspore.__version__, folder=mindspore.__path__[0])
    ascend = mindspore.device_context.ascend
    record(cards=ascend.device_count() if ascend.is_available() else 0)
