"""The standard library's processes, pools, queues and executors, and their copies: multiprocess and loky."""
