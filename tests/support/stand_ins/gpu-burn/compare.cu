extern "C" __global__ void compare(float *values) { values[threadIdx.x] += 1; }
