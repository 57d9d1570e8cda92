"""Calls CANN's C interface directly, as MindSpore does, so that the cards can be tested in a second or two."""

import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import numpy as np

cann = ctypes.CDLL("libascendcl.so")
cann.aclGetRecentErrMsg.restype = c_char_p
FLOAT32, SUM = 4, 0


def made(function, *arguments):
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle


def filled(value, stream, count=4):
    address, values = made(cann.aclrtMalloc, c_size_t(4096), 0), np.full(count, value, np.float32)
    cann.aclrtMemcpyAsync(address, c_size_t(4096), values.tobytes(), c_size_t(values.nbytes), 1, stream)
    return address


def read(address, stream, count=4):
    values = np.zeros(count, np.float32)
    size = c_size_t(values.nbytes)
    if cann.aclrtMemcpyAsync(c_void_p(values.ctypes.data), size, address, size, 2, stream):
        sys.exit(f"The rank was told: {cann.aclGetRecentErrMsg().decode()}")
    return values.tolist()


def race(is_ordered):
    """One stream copies what another has been told to write. Print the copy."""
    writer, reader = made(cann.aclrtCreateStream), made(cann.aclrtCreateStream)
    source, target = filled(1, writer), filled(0, reader)
    read(source, writer), read(target, reader)
    cann.aclrtMemsetAsync(source, c_size_t(16), 0, c_size_t(16), writer)
    if is_ordered:
        cann.aclrtRecordEvent(event := made(cann.aclrtCreateEvent), writer)
        cann.aclrtStreamWaitEvent(reader, event)
    cann.aclrtMemcpyAsync(target, c_size_t(16), source, c_size_t(16), 3, reader)
    print(read(target, reader)[0])


def collectives(*calls):
    """Each rank makes its call, such as AllReduce:4, and prints its result."""
    if "RANK_ID" not in os.environ:
        command = [sys.executable, *sys.argv]
        ranks = [subprocess.Popen(command, env=os.environ | {"RANK_ID": str(rank)}) for rank in range(len(calls))]
        sys.exit(max([rank.wait() for rank in ranks]))
    rank, comm, stream = int(os.environ["RANK_ID"]), c_void_p(), made(cann.aclrtCreateStream)
    assert cann.HcclCommInitRootInfo(len(calls), b"world", rank, byref(comm)) == 0
    kind, _, count = calls[rank].partition(":")
    source, target, count = filled(rank + 1, stream), filled(0, stream, 8), c_uint64(int(count or 0))
    if kind == "AllReduce":
        cann.HcclAllReduce(source, target, count, FLOAT32, SUM, comm, stream)
    elif kind == "AllGather":
        cann.HcclAllGather(source, target, count, FLOAT32, comm, stream)
    elif kind in ("Send", "Recv"):
        getattr(cann, f"Hccl{kind}")(source if kind == "Send" else target, count, FLOAT32, 1 - rank, comm, stream)
    os.write(1, f"{rank} {read(target, stream)}\n".encode())  # in one piece, because the ranks share the pipe


def hold_a_card():
    """Print this process's id and its server's address, and wait to be ended."""
    stream = made(cann.aclrtCreateStream)
    read(filled(1, stream), stream)
    print(os.getpid(), os.environ["MINDTRAIN_CARDS"], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
