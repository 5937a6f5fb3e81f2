"""Camera streams: image decoding, preprocessing and format checks."""
