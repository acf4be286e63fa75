"""The function that XLA calls, and the threads that carry out a plan. Numba compiles both."""

from numba import types

from jnn.backends.cpu import structures as s
from jnn.backends.cpu.addresses import address_of, call, fetch_add, read, reader, stack_words
from jnn.backends.cpu.structures import METADATA_EXTENSION, NUMBER, SLOTS, XLA_VERSION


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

    # A thread may start after this function has returned, so the last to leave frees the job.
    job_address = allocate(JOB_BYTES + 8 * (frame.args__size + frame.rets__size))
    job, buffers = job_at(job_address, 0), job_address + JOB_BYTES
    for i in range(frame.args__size + frame.rets__size):
        if i < frame.args__size:
            buffer = word_at(frame.args__args, i).value
        else:
            buffer = word_at(frame.rets__rets, i - frame.args__size).value
        word_at(buffers, i).value = buffer_at(buffer, 0).data
    job.plan = word_at(buffers, 0).value
    plan, api = plan_at(job.plan, 0), api_at(frame.api, 0)
    job.tasks, job.next_task, job.finished, job.owners = plan.tasks, 0, 0, plan.threads + 1

    room = stack_words()
    for _ in range(plan.threads - 1):
        request = request_at(room, 0)
        request.struct_size, request.extension_start = REQUEST_BYTES, 0
        request.ctx, request.task, request.data = frame.ctx, worker_address(), job_address
        error = call(api.XLA_FFI_ThreadPool_Schedule, room)
        if error:  # XLA has no thread pool here, so this thread takes every task
            destroy_at(room, 0).error = error
            call(api.XLA_FFI_Error_Destroy, room)
            fetch_add(job_address + OWNERS, -1)
    call(worker_address(), job_address)
    while read(job_address + FINISHED) < job.tasks:
        give_way()
    if fetch_add(job_address + OWNERS, -1) == 1:
        release(job_address)
    return 0


def worker(job_address: int) -> int:
    """Take tasks until none is left. Which thread takes a task does not change its result."""
    job, words = job_at(job_address, 0), stack_words()
    while True:
        number = fetch_add(job_address + NEXT_TASK, 1)
        if number >= job.tasks:
            break
        plan = job.plan
        task = task_at(plan + PLAN_BYTES, number)
        while read(job_address + FINISHED) < task.after:
            give_way()
        for block in range(task.first_block, task.last_block):
            for i in range(task.count):
                step = call_at(plan + task.calls, i)
                first = max(step.first_block, task.first_block)
                if not first <= block < (first + 1 if step.once else step.last_block):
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
                        buffer = word_at(job_address + JOB_BYTES, given.buffer).value
                        operand.data, operand.end = buffer + given.offset, buffer + given.size
                        operand.data += task.part * given.per_part + block * given.per_block
                        operand.data += repeat * given.per_repeat
                        operand.row_offsets = plan + given.row_offsets
                        operand.term_offsets = plan + given.term_offsets
                        operand.rows, operand.terms = given.rows, given.terms
                        operand.width = given.width
                        place += OPERAND_BYTES
                    call(slot_at(routine_table(), slot).address, words)
        fetch_add(job_address + FINISHED, 1)
    if fetch_add(job_address + OWNERS, -1) == 1:
        release(job_address)
    return 0


routine_table, worker_address = address_of("jnn_routines"), address_of("jnn_worker")
allocate = types.ExternalFunction("malloc", types.int64(types.int64))
release = types.ExternalFunction("free", types.none(types.int64))
give_way = types.ExternalFunction("sched_yield", types.int32())

frame_at, buffer_at, api_at = (reader(s.XLA[name]) for name in ("CallFrame", "Buffer", "Api"))
extension_at, metadata_at = reader(s.XLA["Metadata_Extension"]), reader(s.XLA["Metadata"])
request_at = reader(s.XLA["ThreadPool_Schedule_Args"])
destroy_at = reader(s.XLA["Error_Destroy_Args"])
plan_at, task_at, call_at, argument_at = map(reader, (s.PLAN, s.TASK, s.CALL, s.ARGUMENT))
job_at, slot_at, word_at = map(reader, (s.JOB, s.SLOT, s.structure("value")))
operand_at = reader(s.structure(" ".join(s.OPERAND)))

JOB_BYTES, PLAN_BYTES, OPERAND_BYTES = s.JOB.itemsize, s.PLAN.itemsize, 8 * len(s.OPERAND)
REQUEST_BYTES = s.XLA["ThreadPool_Schedule_Args"].itemsize
NEXT_TASK, FINISHED, OWNERS = (
    s.JOB.fields[name][1] for name in ("next_task", "finished", "owners")
)
