# One stream's samples. Times here and in every message are nanoseconds on the executor's clock.
string stream
int64[] capture_ns
# RGB bytes at the model's size for a camera, otherwise little-endian float64 rows.
uint8[] data
