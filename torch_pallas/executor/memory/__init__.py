"""The arrays that hold the contents of refs, and reads and writes of their windows."""
