"""Run a kernel outside XLA, with each buffer right against a page that may not be touched."""

import ctypes
import mmap

import numpy as np

from jnn.backends.cpu import library, structures

LIBC = ctypes.CDLL(None)
LIBC.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
PAGE = mmap.PAGESIZE


def guarded(values, at_end, writable):
    pages = -(-values.nbytes // PAGE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * PAGE), np.uint8)
    start = (pages + 1) * PAGE - values.nbytes if at_end else PAGE
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    assert not LIBC.mprotect(memory.ctypes.data, memory.size, 0)
    access = mmap.PROT_READ | mmap.PROT_WRITE * writable
    assert not LIBC.mprotect(memory.ctypes.data + PAGE, pages * PAGE, access)
    return array


def run_guarded(plan):
    """In place of `Plan.run`. Outputs and scratch start as NaN, so that any unset value shows."""
    encoded, runs = plan.encoded(), []
    for at_end in False, True:
        inputs = [guarded(np.asarray(a), at_end, False) for a in (encoded, *plan.inputs.values())]
        unset = (np.full(each.size * each.dtype.itemsize, 255, np.uint8) for each in plan.results)
        outputs = [
            guarded(bits.view(like.dtype).reshape(like.shape), at_end, True)
            for bits, like in zip(unset, plan.results, strict=True)
        ]
        buffers = np.array([each.ctypes.data for each in inputs + outputs])
        taken = np.zeros(sum(stage.parts for stage in plan.stages) * structures.LINE, np.uint8)
        job = np.zeros((), structures.JOB)
        job["buffers"], job["taken"], job["owners"] = buffers.ctypes.data, taken.ctypes.data, 2
        library.C_FUNCTION(library.loaded().worker)(job.ctypes.data)
        runs.append([np.array(each) for each in outputs[:-1]])
    for first, second in zip(*runs, strict=True):
        np.testing.assert_array_equal(first, second)
    return runs[0]
