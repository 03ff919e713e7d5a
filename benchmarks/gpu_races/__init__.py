"""Our sm90 payloads beside hand-written Triton, judged from their machine code. No GPU is needed.

Both sides are compiled at real sizes and disassembled. Thread 0 of a sample of programs is followed through the
machine code, with real page tables, lengths and group sizes, which gives how often each instruction runs.
`grounds.py` lists the grounds on which a row fails. A row for a backward includes the forward where that saves
something for it.

A floor is the time that the busiest of these needs on an H100 SXM, if all else overlaps: instruction issue, tensor
cores, L1, HBM for each array once, or an L2 round trip for each wait on plain loads. It is not a prediction. It leaves
out barriers, shared memory, L2 bandwidth and the host. Bytes are those that instructions ask for, masked or not.
"""
