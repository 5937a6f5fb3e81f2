# 3 x 3 by rows, in the axes of the target's frame.
float64[9] translation_n_per_m
float64 rotation_nm_per_rad
