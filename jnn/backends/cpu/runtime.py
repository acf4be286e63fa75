"""The function that XLA calls, and the threads that carry out a plan. Numba compiles both."""

from typing import Any

from numba import njit, types

from jnn.backends.cpu import structures as s
from jnn.backends.cpu.addresses import address_of, call, fetch_add, read, reader, stack_words
from jnn.backends.cpu.structures import LINE, METADATA_EXTENSION, NUMBER, SLOTS, XLA_VERSION

CLOSED = 1 << 32
"""Added to the threads that have arrived, it turns away any that come too late."""


def handler(address: int) -> int:
    """Run the plan in the first buffer, on this thread and on some of XLA's."""
    frame = frame_at(address, 0)
    if frame.extension_start:
        extension = extension_at(frame.extension_start, 0)
        if extension.extension_base__type == METADATA_EXTENSION:  # XLA asks which version this is
            metadata = metadata_at(extension.metadata, 0)
            metadata.api_version__major_version, metadata.api_version__minor_version = XLA_VERSION
            metadata.traits = 0
            return 0

    plan = plan_at(buffer_at(word_at(frame.args__args, 0).value, 0).data, 0)
    count, api = frame.args__size + frame.rets__size, api_at(frame.api, 0)
    job_address = allocate_zeros(1, JOB_BYTES + 8 * count + LINE * plan.parts)
    job = job_at(job_address, 0)
    job.buffers, job.taken = job_address + JOB_BYTES, job_address + JOB_BYTES + 8 * count
    for i in range(count):
        if i < frame.args__size:
            buffer = word_at(frame.args__args, i).value
        else:
            buffer = word_at(frame.rets__rets, i - frame.args__size).value
        word_at(job.buffers, i).value = buffer_at(buffer, 0).data

    # A thread may start after this function has returned, so the last owner frees the job.
    job.owners = plan.threads + 1
    room = stack_words()
    for _ in range(plan.threads - 1):
        request = request_at(room, 0)
        request.struct_size, request.extension_start = REQUEST_BYTES, 0
        request.ctx, request.task, request.data = frame.ctx, worker_address(), job_address
        error = call(api.XLA_FFI_ThreadPool_Schedule, room)
        if error:  # XLA has no thread pool here, so this thread takes every block
            destroy_at(room, 0).error = error
            call(api.XLA_FFI_Error_Destroy, room)
            fetch_add(job_address + OWNERS, -1)
    call(worker_address(), job_address)
    arrived = fetch_add(job_address + ARRIVED, CLOSED)
    while read(job_address + LEFT) < arrived:
        give_way()
    if fetch_add(job_address + OWNERS, -1) == 1:
        release(job_address)
    return 0


def worker(job_address: int) -> int:
    """Take blocks until none is left. Which thread takes a block does not change its result."""
    job, words = job_at(job_address, 0), stack_words()
    in_time = fetch_add(job_address + ARRIVED, 1) < CLOSED
    plan = word_at(job.buffers, 0).value
    taken, earlier_blocks = job.taken, 0
    for number in range(plan_at(plan, 0).stages if in_time else 0):
        stage = stage_at(plan + PLAN_BYTES, number)
        while read(job_address + FINISHED) < earlier_blocks:
            give_way()
        lowest, finished = stage.blocks, 0  # of the blocks that this scratch has served
        # A core takes the same part in every kernel if it can, since its cache holds those images.
        own, tries = max(this_core(), 0) % stage.parts, 0
        while tries < stage.parts and fetch_add(taken + LINE * own + 8, 1):
            own, tries = (own + 1) % stage.parts, tries + 1
        for turn in range(stage.parts if tries < stage.parts else 0):
            part = (own + turn) % stage.parts
            first, last = (
                part * stage.blocks // stage.parts,
                (part + 1) * stage.blocks // stage.parts,
            )
            scratch, share = (part, last - first) if stage.fixed else (own, 1)
            lowest = stage.blocks if stage.fixed else lowest
            while read(taken + LINE * part) < last - first:
                start = first + fetch_add(taken + LINE * part, share)
                for block in range(start, min(start + share, last)):
                    run_block(plan, stage, job.buffers, block, scratch, lowest, words)
                    lowest, finished = min(lowest, block), finished + 1
        fetch_add(job_address + FINISHED, finished)
        taken, earlier_blocks = taken + LINE * stage.parts, earlier_blocks + stage.blocks
    fetch_add(job_address + LEFT, in_time)
    if fetch_add(job_address + OWNERS, -1) == 1:
        release(job_address)
    return 0


@njit(inline="always")
def run_block(
    plan: int, stage: Any, buffers: int, block: int, part: int, lowest: int, words: int
) -> None:
    """Make each of a stage's calls on one block, with the scratch of ``part``."""
    for i in range(stage.count):
        step = call_at(plan + stage.calls, i)
        has_run = step.once and step.first_block <= lowest < step.last_block
        if has_run or not step.first_block <= block < step.last_block:
            continue
        slot = step.routine % SLOTS
        while slot_at(routine_table(), slot).routine != step.routine:
            slot = (slot + 1) % SLOTS
        for repeat in range(step.repeats):
            place = words
            for j in range(step.count):
                given, operand = argument_at(plan + step.arguments, j), operand_at(place, 0)
                operand.data = given.offset
                if given.buffer == NUMBER:
                    place += 8
                    continue
                buffer = word_at(buffers, given.buffer).value
                operand.data += buffer + part * given.per_part + block * given.per_block
                operand.data += repeat * given.per_repeat
                operand.end = buffer + given.size
                operand.row_offsets = plan + given.row_offsets
                operand.term_offsets = plan + given.term_offsets
                operand.rows, operand.terms, operand.width = given.rows, given.terms, given.width
                place += OPERAND_BYTES
            call(slot_at(routine_table(), slot).address, words)


routine_table, worker_address = address_of("jnn_routines"), address_of("jnn_worker")
allocate_zeros = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
release = types.ExternalFunction("free", types.none(types.int64))
this_core = types.ExternalFunction("jnn_this_core", types.int32())
give_way = types.ExternalFunction("sched_yield", types.int32())

frame_at, buffer_at, api_at = (reader(s.XLA[name]) for name in ("CallFrame", "Buffer", "Api"))
extension_at, metadata_at = reader(s.XLA["Metadata_Extension"]), reader(s.XLA["Metadata"])
request_at = reader(s.XLA["ThreadPool_Schedule_Args"])
destroy_at = reader(s.XLA["Error_Destroy_Args"])
plan_at, stage_at, call_at, argument_at = map(reader, (s.PLAN, s.STAGE, s.CALL, s.ARGUMENT))
job_at, slot_at, word_at = map(reader, (s.JOB, s.SLOT, s.structure("value")))
operand_at = reader(s.structure(" ".join(s.OPERAND)))

JOB_BYTES, PLAN_BYTES, OPERAND_BYTES = s.JOB.itemsize, s.PLAN.itemsize, 8 * len(s.OPERAND)
REQUEST_BYTES = s.XLA["ThreadPool_Schedule_Args"].itemsize
ARRIVED, LEFT, FINISHED, OWNERS = (
    s.offset(s.JOB, name) for name in ("arrived", "left", "finished", "owners")
)
