# The executor's receipt for a chunk. It completes the request.
int64 request_ns
int64 received_ns
int64 usable_ns
# Actions whose time had passed.
uint32 dropped
# False in shadow, and for a chunk of another run or one overtaken by a newer chunk.
bool followed
